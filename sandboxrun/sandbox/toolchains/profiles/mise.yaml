version: 1
programs: [mise]
versions: ['.local/share/mise/installs/*']
folders: [.local/share/mise/plugins, .local/share/mise/shims, .local/share/mise/migrations, .tool-versions]
# The rest of these files, [env] above all, often holds tokens.
settings:
  .config/mise/config.toml: &versions [tools, alias, tool_alias, settings.idiomatic_version_file_enable_tools]
  .config/mise/conf.d/*.toml: *versions
  .config/mise.toml: *versions
  .mise.toml: *versions
  mise.toml: *versions
secrets: [.config/mise]
moved_by:
  .local/share/mise: MISE_DATA_DIR
  .config/mise: MISE_CONFIG_DIR
  .config/mise/config.toml: MISE_GLOBAL_CONFIG_FILE
env:
  pass: [MISE_ENV, MISE_OFFLINE]
  set: {MISE_TRUSTED_CONFIG_PATHS: '${repo}'}   # the command can run the repository's code anyway
