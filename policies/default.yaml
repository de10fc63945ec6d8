# The whole repository, under the built-in rules. No network but the agent's own model.
version: 1
write:
  allow: ['**']
home: keep
