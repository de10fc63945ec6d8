"""The lists that hold under every policy."""

import re

# A secret's name, with what editors and people put around it for a backup.
_SECRET = re.compile(
    r"[.#]*(?:.*\.env|\.env[-_.].*|\.envrc(?:\..*)?|[._]netrc|\.pypirc|\.pgpass|\.git-credentials|\.vault-token"
    r"|id_(?:rsa|dsa|ecdsa|ed25519)(?:[-_][^.]*)?|\.ssh|\.aws|\.gnupg)"
    r"(?:[~#]|\.~\d+~|\.(?:sw.|un~|bak|backup|old|orig|save|tmp)| copy(?: \d+)?| \(\w+\))*"
    r"|\.sandboxrun-.*",  # a promotion in progress
    re.DOTALL,
)
_TEMPLATE_ENDINGS = (".example", ".sample", ".template", "-example", "-sample", "_example", "_sample")

# Hidden in advance, in case the host creates them during a run.
USUAL_SECRETS = (".env", ".env~", ".env.local", ".env.development", ".env.production", ".env.swp", ".envrc")

# Harmless as often as not, so hidden only when the content says so.
_SUSPECT_ENDINGS = (".pem", ".key", "_key", "_rsa", "_ed25519", ".ppk", ".npmrc", ".yarnrc.yml")
SECRET_CONTENT = rb"PRIVATE KEY-----|PuTTY-User-Key-File|(?:_authToken|_auth|_password|npmAuthToken) *[=:] *[\"']?\w"
FIXTURE_FOLDERS = frozenset({"test", "tests", "testdata", "fixtures", "__fixtures__", "__tests__", "spec"})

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

MOVING = ".sandboxrun-moving-"  # starts the name of a folder that we make, for an instant, in a live workspace

MAX_DEPTH = 200
MAX_PATH_BYTES = 4000
MAX_CHANGES = 2_000_000
MAX_BYTES = 64 << 30


def is_secret_name(name: str) -> bool:
    name = name.lower()
    return _SECRET.fullmatch(name) is not None and not name.endswith(_TEMPLATE_ENDINGS)


def is_suspect_name(name: str) -> bool:
    return name.lower().endswith(_SUSPECT_ENDINGS)


def is_git(name: str) -> bool:
    """Also the spellings that a case-blind or Windows filesystem takes for .git."""
    return name.lower().rstrip(". ") in (".git", "git~1")


def is_too_deep(path: str) -> bool:
    """Whether a path is past the limits on depth and length."""
    return len(path) > 2 * MAX_DEPTH and (
        path.count("/") >= MAX_DEPTH or len(path.encode(errors="surrogateescape")) > MAX_PATH_BYTES
    )


def looks_secret(variable: str) -> bool:
    """Whether an environment variable's name suggests a credential."""
    anywhere = "KEY|TOKEN|SECRET|PASS|CRED|AUTH(?!OR(?!IZ))|PRIVATE|COOKIE|SESSION|SALT|WEBHOOK|_PWD"
    return re.search(f"{anywhere}|(?:^|_)(?:DSN|PAT|PW|JWT|SK)(?:_|$)", variable.upper()) is not None


def is_special_name(name: str) -> bool:
    """Whether any list here could match it."""
    return name.lower() in _LISTED or is_git(name) or is_secret_name(name)


_LISTED = frozenset(path.rpartition("/")[2] for path in (*LITTER, *HELD))
