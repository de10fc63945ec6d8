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

# What the host or CI runs without asking.
HELD = frozenset(
    """
    .github/workflows .github/actions .forgejo/workflows .gitea/workflows .gitlab-ci.yml .circleci .buildkite
    .travis.yml .drone.yml .woodpecker .woodpecker.yml jenkinsfile azure-pipelines.yml bitbucket-pipelines.yml
    .husky .githooks .pre-commit-config.yaml .pre-commit-config.yml lefthook.yml .lefthook.yml .gitmodules
    .vscode .devcontainer .devcontainer.json .cursor .claude .codex .gemini .agents .opencode opencode.json
    opencode.jsonc .aider.conf.yml .mcp.json .sandboxrun.yaml
    """.split()  # noqa: SIM905
)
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
    return name.lower() in _LISTED or is_git(name)


def virtualenv_part(path: str) -> Literal["litter", "installed"] | None:
    """Classify a path within a virtualenv's folder. What was probably installed is still kept, as it may be work."""
    if re.fullmatch(_VIRTUALENV_OWN, path, re.DOTALL):
        return "litter"
    return "installed" if path.partition("/")[0] in _VIRTUALENV_SHARED else None


def is_cache(name: str) -> bool:
    """Tell whether nobody would miss an ignored file or folder of this name."""
    return "cache" in name.lower() or name.endswith(_CACHE_ENDINGS)
