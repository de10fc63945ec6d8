"""Which files hold secrets, by their name or their content."""

import os
import re

# The name of a secret file, with the prefixes and suffixes that editors and people give to backups.
_SECRET = re.compile(
    r"[.#]*(?:.*\.env|\.env[-_.].*|\.envrc(?:\..*)?|[._]netrc|\.pypirc|\.pgpass|\.git-credentials|\.vault-token"
    r"|id_(?:rsa|dsa|ecdsa|ed25519)(?:[-_][^.]*)?|\.ssh|\.aws|\.gnupg)"
    r"(?:[~#]|\.~\d+~|\.(?:sw.|un~|bak|backup|old|orig|save|tmp)| copy(?: \d+)?| \(\w+\))*"
    r"|\.sandboxrun-.*",  # a promotion in progress
    re.DOTALL,
)
_TEMPLATE_ENDINGS = (".example", ".sample", ".template", "-example", "-sample", "_example", "_sample")
# These are hidden in advance, in case the host creates them during a run.
USUAL_SECRETS = (".env", ".env~", ".env.local", ".env.development", ".env.production", ".env.swp", ".envrc")
# Files with these endings are often harmless, so they are hidden only if their content holds a secret.
_SUSPECT_ENDINGS = (".pem", ".key", "_key", "_rsa", "_ed25519", ".ppk", ".npmrc", ".yarnrc.yml")
_SECRET_CONTENT = rb"PRIVATE KEY-----|PuTTY-User-Key-File|(?:_authToken|_auth|_password|npmAuthToken) *[=:] *[\"']?\w"
# Tests and installed packages ship sample keys.
_EXEMPT_FOLDERS = frozenset(
    {"test", "tests", "testdata", "fixtures", "__fixtures__", "__tests__", "spec", "node_modules", "site-packages"}
)
_HOME_SECRETS = (
    ".ssh", ".gnupg", ".aws", ".netrc", ".git-credentials", ".npmrc", ".pypirc", ".docker", ".kube", ".condarc",
    ".cargo/credentials.toml", ".cargo/credentials", ".config/pip/pip.conf", ".config/gh", ".m2/settings.xml",
)  # fmt: skip
_SYSTEM_SECRETS = ("/usr/etc/npmrc", "/usr/local/etc/npmrc", "/usr/pip.conf", "/usr/local/pip.conf")
_TOOL_SETTINGS = frozenset({"npmrc", "pip.conf", "uv.toml", ".condarc", "condarc", "credentials", "credentials.toml"})


def is_secret_name(name: str) -> bool:
    name = name.lower()
    return _SECRET.fullmatch(name) is not None and not name.endswith(_TEMPLATE_ENDINGS)


def is_suspect_name(name: str) -> bool:
    return name.lower().endswith(_SUSPECT_ENDINGS)


def may_hold_credentials(name: str) -> bool:
    return name in _TOOL_SETTINGS or is_secret_name(name) or is_suspect_name(name)


def is_judged_by_content(path: str) -> bool:
    """Tell whether `holds_secret` decides about the file at this path of a repository."""
    *folders, name = path.split("/")
    return is_suspect_name(name) and _EXEMPT_FOLDERS.isdisjoint(folders)


def holds_secret(content: bytes) -> bool:
    return re.search(_SECRET_CONTENT, content) is not None


def credential_files(home: str) -> list[str]:
    """Return the real paths of the well-known credential files that exist in the home folder or the system."""
    paths = (*_SYSTEM_SECRETS, *(f"{home}/{name}" for name in _HOME_SECRETS))
    return [os.path.realpath(path) for path in paths if os.path.exists(path)]
