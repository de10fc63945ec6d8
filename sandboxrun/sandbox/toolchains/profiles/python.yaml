version: 1
installs:
  pyvenv.cfg: {folders: [pyvenv.cfg]}
caches:
  .cache/pip:
moved_by: {.cache/pip: PIP_CACHE_DIR}
env:
  pass: [PYENV_ROOT, PYENV_VERSION, VIRTUAL_ENV]
  certificates: [REQUESTS_CA_BUNDLE, PIP_CERT]
