"""The host's package caches, and where the tools look for them inside."""

import os
from collections.abc import Mapping

from sandboxrun.sandbox.toolchains.view import View, is_system, names_in

GO_MODULES = "go/pkg/mod"
# The place in a home -> the variables that move it, each with the rest of the path.
# Build caches are left out: they hold what other projects embedded and printed.
_CACHES = {
    ".cache/pip": {"PIP_CACHE_DIR": "", "XDG_CACHE_HOME": "pip"},
    ".cache/uv": {"UV_CACHE_DIR": "", "XDG_CACHE_HOME": "uv"},
    ".npm/_cacache": {"npm_config_cache": "_cacache", "NPM_CONFIG_CACHE": "_cacache"},
    ".npm/_npx": {"npm_config_cache": "_npx", "NPM_CONFIG_CACHE": "_npx"},
    ".cache/yarn": {"YARN_CACHE_FOLDER": "", "XDG_CACHE_HOME": "yarn"},
    ".cache/node/corepack": {"COREPACK_HOME": "", "XDG_CACHE_HOME": "node/corepack"},
    ".local/share/pnpm/store": {"PNPM_HOME": "store", "XDG_DATA_HOME": "pnpm/store"},
    GO_MODULES: {"GOMODCACHE": "", "GOPATH": "pkg/mod"},
    ".cargo/registry": {"CARGO_HOME": "registry"},
    ".m2/repository": {},
}


def find_caches(view: View, environ: Mapping[str, str]) -> dict[str, str]:
    """The place in the private home -> the host's folder."""
    found = {}
    for place, moves in _CACHES.items():
        moved = (f"{environ[name].partition(':')[0]}/{rest}" for name, rest in moves.items() if environ.get(name))
        path = next(moved, f"{view.home}/{place}")
        if path.startswith("/") and os.path.isdir(path):
            real = view.follow(path)
            if real and view.may_show(real) and not is_system(real) and os.access(real, os.R_OK | os.X_OK):
                found[place] = real
                # Clones are kept with their remote's URL, which can hold a token.
                view.hidden.update(f"{real}/{name}" for name in names_in(real) if name.startswith("git-v"))
                view.hidden.update([f"{real}/cache/vcs"] if place == GO_MODULES else [])
    return found
