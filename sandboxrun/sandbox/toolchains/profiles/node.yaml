version: 1
installs:
  include/node:
  lib/node_modules:
caches:
  .npm/_cacache:
  .npm/_npx:
  .cache/node/corepack:
moved_by: {.npm: [npm_config_cache, NPM_CONFIG_CACHE], .cache/node/corepack: COREPACK_HOME}
env:
  certificates: [NODE_EXTRA_CA_CERTS, npm_config_cafile]
