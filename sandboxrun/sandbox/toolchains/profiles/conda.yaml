version: 1
installs:
  conda-meta:
    folders: [conda-meta, condabin, compiler_compat, ssl, go, '*-conda-linux-gnu']
    secrets: [conda-meta/state, conda-meta/history]   # the environment's variables, and commands with channel tokens
env:
  pass: [CONDA_PREFIX]
