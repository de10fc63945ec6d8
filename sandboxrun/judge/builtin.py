"""The lists and limits that hold under every policy. The names of secret files are in `secrets.files`."""

from sandboxrun.fs.paths import name_of

# What tools leave behind and can make again. A virtualenv, known by this file in it, is litter too.
VIRTUALENV_MARK = "pyvenv.cfg"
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
