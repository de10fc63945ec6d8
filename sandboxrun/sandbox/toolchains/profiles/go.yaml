version: 1
installs:
  pkg/tool: {folders: [pkg, src, api, misc, go.env, VERSION]}
install_variables: [GOROOT]
caches:
  go/pkg/mod:
    secrets: [cache/vcs]   # clones are kept with their remote's URL, which can hold a token
    without_overlay:
      folders: [cache/download]
      env: {GOPROXY: 'file://${caches}/go/pkg/mod/cache/download,https://proxy.golang.org,direct'}
moved_by: {go: GOPATH, go/pkg/mod: GOMODCACHE}
env:
  pass: [GOTOOLCHAIN]
