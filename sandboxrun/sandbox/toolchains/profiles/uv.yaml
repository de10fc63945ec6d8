version: 1
versions: [.local/share/uv/python]
caches: {.cache/uv: {secrets: ['git-v*']}}   # clones are kept with their remote's URL, which can hold a token
secrets: [.config/uv/uv.toml, .local/share/uv/credentials]
moved_by: {.cache/uv: UV_CACHE_DIR, .local/share/uv/python: UV_PYTHON_INSTALL_DIR}
env:
  pass: [UV_PYTHON_INSTALL_DIR]
  set: {UV_LINK_MODE: copy}   # its cache and the workspace are different mounts
