version: 1
project_files: [Cargo.toml]
installs:
  lib/rustlib:
# These are shown one by one, because rustup creates folders beside them.
folders: [.rustup/toolchains, .rustup/settings.toml, .rustup/update-hashes]
caches:
  .cargo/registry:
    without_overlay: {folders: [index, cache], link: true, copy: [index/*]}
secrets: [.cargo/credentials.toml, .cargo/credentials]
moved_by: {.rustup: RUSTUP_HOME, .cargo: CARGO_HOME}
env:
  pass: [RUSTUP_HOME, RUSTUP_TOOLCHAIN]
  certificates: [CARGO_HTTP_CAINFO]
landlock:
  empty_above: [.cargo/config.toml, .cargo/config]
