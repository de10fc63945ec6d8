# Everyday coding: the whole repository and the package registries.
version: 1
write:
  allow: ['**']
  review: ['*secret*', '*credentials*']
network:
  allow: ['@pypi', '@npm', '@go', '@crates']
home: keep
