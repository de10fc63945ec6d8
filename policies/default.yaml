# The whole repository, under the built-in rules. No network but the agent's own model.
version: 1
write:
  allow: ['**']
  hidden: discard   # `cp .env.example .env` is kept with the run, and the rest lands
git: follow         # commits, branches and tags arrive as if git had run outside
land: auto          # an agent that is open on a terminal lands after each turn
home: keep
