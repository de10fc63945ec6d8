version: 1
programs: [pnpm]
project_files: [pnpm-lock.yaml, pnpm-workspace.yaml]
folders: [.cache/pnpm/lockfile-verified.jsonl]   # without it, an install asks the registry about every package again
caches:
  .local/share/pnpm/store: {named_in: [node_modules/.modules.yaml]}
secrets: [.config/pnpm/rc, .config/pnpm/auth.ini, .config/pnpm/config.yaml]
moved_by: {.local/share/pnpm: PNPM_HOME}
# Left alone, pnpm starts a new store on the workspace's mount. npm would warn of npm_config_store_dir.
files:
  .config/pnpm/rc: |
    store-dir=~/.local/share/pnpm/store
env:
  set:
    pnpm_config_store_dir: ${home}/.local/share/pnpm/store
    npm_config_globalconfig: ${home}/.config/npm/npmrc   # the system's is hidden, and pnpm would warn of that
