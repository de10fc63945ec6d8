"""The lists and limits that hold under every policy. The names of secret files are in `secrets.files`."""

import re
from typing import Literal

from sandboxrun.fs.paths import name_of

VIRTUALENV_MARK = "pyvenv.cfg"
# The files of a virtualenv that only Python and its installers make, and the places that they share with other work.
_VIRTUALENV_OWN = (
    r"pyvenv\.cfg|\.gitignore|\.lock|CACHEDIR\.TAG|bin|include|lib|lib64|bin/(?:python|pypy|pip|(?:de)?[Aa]ctivate)[^/]*"
    r"|(?:lib|lib64|include)/(?:python\d|pypy|site(?=/|$)).*"
)
_VIRTUALENV_SHARED = ("bin", "etc", "include", "man", "share")
# What tools leave behind and can make again.
LITTER = frozenset(
    {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", ".tox", ".nox", "node_modules"}
)

LEFTHOOK_FILES = tuple(
    f"{start}lefthook{local}.{ending}"
    for start in ("", ".", ".config/")
    for local in ("", "-local")
    for ending in ("yml", "yaml", "toml", "json", "jsonc")
)
# What the host or CI runs without asking: a name in lower case, or a folder's name and a name in it, at any depth.
_HELD_BY_KIND = {
    "CI": """
        .github/workflows .github/actions .forgejo/workflows .forgejo/actions .gitea/workflows .gitea/actions
        .gitlab/ci .gitlab-ci .circleci .buildkite .woodpecker .semaphore .teamcity .tekton .azure-pipelines
        .azuredevops .cirrus.star .drone.star .drone.jsonnet jenkinsfile
        """,
    "git and its hook managers": """
        .gitmodules .husky .githooks .git-hooks .lefthook .lefthook-local .huskyrc .lintstagedrc prek.toml
        .overcommit.yml captainhook.json grumphp.yml
        """,
    "package managers": """
        .npmrc .yarnrc .yarnrc.yml .yarn/releases .yarn/plugins .yarn/sdks .pnpmfile.cjs .pnpmfile.mjs pnpmfile.js
        .pnp.cjs .pnp.loader.mjs bunfig.toml binding.gyp .bundle/config pip.conf uv.toml .condarc nuget.config
        """,
    "build tools and version managers": """
        .cargo/config .cargo/config.toml .mvn gradle-wrapper.properties gradle-wrapper.jar init.gradle init.gradle.kts
        .bazelrc .bazeliskrc .sbtopts .jvmopts .envrc .mise .config/mise .rtx.toml
        """,
    "editors": """
        .vscode .devcontainer .devcontainer.json .cursor .windsurf .idea .run .fleet .zed .helix .nvim.lua .nvimrc
        .exrc .lvimrc .lazy.lua .neoconf.json .vim/coc-settings.json .dir-locals.el .dir-locals-2.el .gitpod.yml
        """,
    "agents": """
        .claude .codex .gemini .agents .opencode opencode.json opencode.jsonc .aider.conf.yml .mcp.json .github/hooks
        .kiro/hooks .kiro/settings .roo/mcp.json
        """,
}
_HELD_YAML = """
    .gitlab-ci .travis .drone .woodpecker .cirrus appveyor .appveyor azure-pipelines .azure-pipelines
    bitbucket-pipelines buildkite cloudbuild buildspec codemagic bitrise .pre-commit-config sandboxrun .sandboxrun
    """
HELD = frozenset(
    (
        *" ".join(_HELD_BY_KIND.values()).split(),
        *(stem + ending for stem in _HELD_YAML.split() for ending in (".yml", ".yaml")),
        *LEFTHOOK_FILES,
    )
)
_HELD_SPELLINGS = re.compile(
    r"jenkinsfile[._-][\w-]+|azure-pipelines[.-].*\.ya?ml|\.gitlab-ci[.-].*\.ya?ml|\.?mise(\.[\w.-]+)?\.toml"
    r"|\.(huskyrc|lintstagedrc)\.\w+|(husky|lint-staged)\.config\.\w+|\.?simple-git-hooks\.([cm]?js|json)"
)
_HELD_ENDINGS = (".code-workspace", ".sublime-project", ".jenkinsfile", ".gitlab-ci.yml")
HELD_PARENTS = frozenset(name.partition("/")[0] for name in HELD if "/" in name)
_LISTED = frozenset(name_of(path) for path in (*LITTER, *HELD))

MOVING = ".sandboxrun-moving-"  # the prefix of the temporary folders that `workspace.live` makes

MAX_DEPTH = 200
MAX_PATH_BYTES = 4000
MAX_CHANGES = 2_000_000
MAX_BYTES = 64 << 30
TOO_DEEP = f"past the limit of {MAX_DEPTH} folders or {MAX_PATH_BYTES} bytes"
_CACHE_ENDINGS = (
    ".pyc", ".egg-info", ".coverage", ".tsbuildinfo", ".DS_Store", ".gradle", ".next", ".nuxt", ".turbo", ".svelte-kit"
)  # fmt: skip


def is_git(name: str) -> bool:
    """Tell whether the name is .git, or one that a case-insensitive or Windows filesystem treats as .git."""
    return name.lower().rstrip(". ") in (".git", "git~1")


def is_too_deep(path: str) -> bool:
    """Tell whether a path is past the limit on depth or on length."""
    return len(path) > 2 * MAX_DEPTH and (
        path.count("/") >= MAX_DEPTH or len(path.encode(errors="surrogateescape")) > MAX_PATH_BYTES
    )


def is_special_name(name: str) -> bool:
    """Tell whether any list in this module could match a file of this name."""
    return name.lower() in _LISTED or is_git(name) or is_held_name(name.lower())


def is_held_name(name: str) -> bool:
    """Tell whether the host or CI runs what has this name, which is in lower case, in whatever folder it lies."""
    return name in HELD or name.endswith(_HELD_ENDINGS) or bool(_HELD_SPELLINGS.fullmatch(name))


def virtualenv_part(path: str) -> Literal["litter", "installed"] | None:
    """Classify a path within a virtualenv's folder. What was probably installed is still kept, as it may be work."""
    if re.fullmatch(_VIRTUALENV_OWN, path, re.DOTALL):
        return "litter"
    return "installed" if path.partition("/")[0] in _VIRTUALENV_SHARED else None


def is_cache(name: str) -> bool:
    """Tell whether nobody would miss an ignored file or folder of this name."""
    return "cache" in name.lower() or name.endswith(_CACHE_ENDINGS)
