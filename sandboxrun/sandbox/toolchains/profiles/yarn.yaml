version: 1
project_files: [yarn.lock]
caches:
  .cache/yarn:
  .yarn/berry/cache:
    named_in: [.pnp.cjs, .pnp.data.json]
    without_overlay: {link: true}
  .yarn/berry/metadata:
secrets: [.yarnrc, .yarnrc.yml]
moved_by: {.cache/yarn: YARN_CACHE_FOLDER, .yarn/berry: YARN_GLOBAL_FOLDER}
env:
  # Yarn 2 and later stop at a YARN_ variable that they do not know, such as YARN_NO_PROXY.
  set:
    YARN_HTTP_PROXY: http://${proxy_host}:${proxy_port}
    YARN_HTTPS_PROXY: http://${proxy_host}:${proxy_port}
landlock:
  empty_above: [.yarnrc.yml, .yarnrc, .npmrc]
