# An unattended job: the whole repository and the package registries, within limits, and no rash git command.
version: 1
write:
  allow: ['**']
network:
  allow: ['@pypi', '@npm', '@go', '@crates']
env:
  pass: [CI]
commands:
  deny: [git push, git commit --no-verify, git reset --hard, git clean -f]
limits:
  timeout: 1h
