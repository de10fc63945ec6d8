"""Which files hold secrets, by their name or their content."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Literal

from sandboxrun.fs.paths import join, name_of, parent_of
from sandboxrun.policy.patterns import matches_wildcards
from sandboxrun.policy.text import encoding_of
from sandboxrun.secrets.credentials import SOURCE_ENDINGS, credentials_in_file
from sandboxrun.secrets.detectors import find_shapes
from sandboxrun.secrets.table import PATTERNS, FileKind
from sandboxrun.secrets.variables import looks_random

# The name of a secret file, with the prefixes and suffixes that editors and people give to backups.
_SECRET = re.compile(
    r"[.#]*(?:.*\.env|\.env[-_.].*|\.envrc(?:\..*)?|[._]netrc|\.pypirc|\.pgpass|\.git-credentials|\.vault-token"
    r"|id_(?:rsa|dsa|ecdsa|ed25519)(?:[-_][^.]*)?|\.ssh|\.aws|\.gnupg|\.envs|\.dev\.vars(?:\..*)?)"
    r"(?:[~#]|\.~\d+~|\.(?:sw.|un~|bak|backup|old|orig|save|tmp)| copy(?: \d+)?| \(\w+\))*"
    r"|\.sandboxrun-.*",  # a promotion in progress
    re.DOTALL,
)
_TEMPLATE_ENDINGS = (".example", ".sample", ".template", "-example", "-sample", "_example", "_sample")
# These are hidden in advance, in case the host creates them during a run.
USUAL_SECRETS = (".env", ".env~", ".env.local", ".env.development", ".env.production", ".env.swp", ".envrc")
_BACKUP_ENDINGS = ("~", ".bak", ".backup", ".old", ".orig", ".save")
_ENDINGS = {name_of(pattern).rpartition("*")[2] for patterns in PATTERNS.values() for pattern in patterns}
_LISTED_ENDINGS = (*_BACKUP_ENDINGS, *_ENDINGS)
_SECRET_FOLDERS = frozenset({".ssh", ".aws", ".gnupg", ".envs"})
# Installed packages, tests and examples ship sample keys.
_PACKAGE_FOLDERS = frozenset({"node_modules", "site-packages"})
_SAMPLE_FOLDERS = frozenset(
    """
    test tests testing testdata test-data test_data fixture fixtures __fixtures__ __tests__ spec specs e2e example
    examples sample samples
    """.split()  # noqa: SIM905
)
# A value with one of these words is made up, unless it also looks random.
_MADE_UP = ("test", "dev", "local", "dummy", "fake", "example", "sample", "demo", "secret", "password", "foo", "1234")
type Standing = Literal["untracked", "changed", "committed"]  # how a file compares with HEAD
_HOME_SECRETS = (
    ".ssh", ".gnupg", ".aws", ".netrc", ".git-credentials", ".npmrc", ".pypirc", ".docker", ".kube", ".condarc",
    ".cargo/credentials.toml", ".cargo/credentials", ".config/pip/pip.conf", ".config/gh", ".m2/settings.xml",
)  # fmt: skip
_SYSTEM_SECRETS = ("/usr/etc/npmrc", "/usr/local/etc/npmrc", "/usr/pip.conf", "/usr/local/pip.conf")
_TOOL_SETTINGS = frozenset({"npmrc", "pip.conf", "uv.toml", ".condarc", "condarc", "credentials", "credentials.toml"})
STAGING_AREA = ".sandboxrun-staging"  # at the top of a repository, while a landing from another filesystem lasts


def is_secret_name(name: str) -> bool:
    name = name.lower()
    return _SECRET.fullmatch(name) is not None and not name.endswith(_TEMPLATE_ENDINGS)


def kind_of(path: str) -> FileKind | None:
    """Look a path up in the table. An installed package's files are judged by their own name alone."""
    *folders, name = path.lower().split("/")
    if is_secret_name(name) or (not _SECRET_FOLDERS.isdisjoint(folders) and not name.endswith(_TEMPLATE_ENDINGS)):
        return "secret"
    if not name.endswith(_LISTED_ENDINGS):
        return None
    while name.endswith(_BACKUP_ENDINGS):
        name = name[:-1] if name.endswith("~") else name.rpartition(".")[0]
    for folder, pattern, kind in _by_extension().get(_extension(name), ()):
        is_likely = all(part in name for part in pattern.split("*")) and folder in ("", *folders[-1:])
        if is_likely and matches_wildcards(pattern, name):
            return kind if _PACKAGE_FOLDERS.isdisjoint(folders) else None
    return None


def listed_among(folder: str, names: list[str]) -> set[str]:
    """Return the names in a folder for which `kind_of` has an answer. This is quicker than asking for each."""
    if _SECRET_FOLDERS.isdisjoint(folder.lower().split("/")):
        names = [name for name in names if (low := name.lower()).endswith(_LISTED_ENDINGS) or _SECRET.fullmatch(low)]
    return {name for name in names if kind_of(join(folder, name))}


def is_suspect_name(name: str) -> bool:
    """Tell whether the table lists a name as that of a file which may hold credentials, though it need not."""
    return kind_of(name) not in (None, "secret")


def is_hidden_file(path: str, content: Callable[[], bytes | None], standing: Standing) -> bool:
    """Decide about a file that the table lists. A file of settings counts if it needs placeholders.

    `content` returns None for a file that is too large to search.
    """
    kind, is_sample = kind_of(path), not _SAMPLE_FOLDERS.isdisjoint(path.lower().split("/")[:-1])
    if is_always_hidden(path) or (kind == "secret" and standing != "committed"):
        return True
    if kind is None or (kind == "store" and standing == "untracked"):
        return kind is not None
    if kind == "settings" and standing != "untracked" and path.endswith(SOURCE_ENDINGS):
        return False
    if (data := content()) is None:
        return kind == "secret" or standing == "untracked"
    if standing == "committed" and is_sample and kind != "secret":
        return False
    if kind == "secret" and b"\0" in data and encoding_of(data) == "utf-8-sig":
        return True
    if b"PRIVATE KEY-----" in data or b"PuTTY-User-Key-File" in data or find_shapes(data):
        return True
    if standing == "committed" and kind in ("store", "key"):
        return False
    values = credentials_in_file(path, data)
    if standing == "committed":
        return any(looks_random(value) or not any(word in value.lower() for word in _MADE_UP) for value in values)
    return bool(values)


def is_always_hidden(path: str) -> bool:
    """Tell whether a file is hidden whatever it holds, and whether or not git has it."""
    *folders, name = path.lower().split("/")
    return name == ".env" and _SAMPLE_FOLDERS.isdisjoint(folders)


def may_hold_credentials(name: str) -> bool:
    return name in _TOOL_SETTINGS or is_secret_name(name) or is_suspect_name(name)


def credential_files(home: str) -> list[str]:
    """Return the real paths of the well-known credential files that exist in the home folder or the system."""
    paths = (*_SYSTEM_SECRETS, *(f"{home}/{name}" for name in _HOME_SECRETS))
    return [os.path.realpath(path) for path in paths if os.path.exists(path)]


@cache
def _by_extension() -> dict[str, list[tuple[str, str, FileKind]]]:
    """Index the table, with each pattern split into its folder and its name. Those with a folder come first."""
    index = defaultdict(list)
    for kind, patterns in PATTERNS.items():
        for pattern in patterns:
            index[_extension(name_of(pattern))].append((parent_of(pattern), name_of(pattern), kind))
    return {extension: sorted(rows, key=lambda row: not row[0]) for extension, rows in index.items()}


def _extension(name: str) -> str:
    return name.rpartition(".")[2] if "." in name else ""
