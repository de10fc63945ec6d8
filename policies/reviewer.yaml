# Read-only. Any write to the repository refuses the run, even a temporary or an ignored one.
version: 1
write:
  allow: []
  deny: ['**']
  ignored: judge
  undone: refuse
