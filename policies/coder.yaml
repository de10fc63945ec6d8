# Everyday coding: the whole repository and the package registries.
version: 1
write:
  allow: ['**']
  hidden: discard   # `cp .env.example .env` is kept with the run, and the rest lands
  review: ['*secret*', '*credentials*']
network:
  allow: ['@pypi', '@npm', '@go', '@crates']
git: follow         # commits, branches and tags arrive as if git had run outside
land: auto          # an agent that is open on a terminal lands after each turn
home: keep
