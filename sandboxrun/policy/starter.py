"""The commented policy that `init` writes."""

import json
from collections.abc import Collection, Iterable

from sandboxrun.policy.patterns import check_pattern

# A file at the top, the registry that it implies, and the usual way to test such a project.
_ECOSYSTEMS = (
    ("pyproject.toml", "@pypi", "python3, -m, pytest, -q"),
    ("requirements.txt", "@pypi", "python3, -m, pytest, -q"),
    ("package.json", "@npm", "npm, test"),
    ("go.mod", "@go", "go, test, ./..."),
    ("Cargo.toml", "@crates", "cargo, test"),
)
_TEMPLATE = """\
# {use}
# `sandboxrun check` validates a policy, and `sandboxrun explain` says what it makes of a path.
version: 1

write:
  # Changes land only if every touched path is listed. `src/` is a tree; `*` stays within one name.
  allow:{allow}
  # Never written, even where allowed. Read as in .gitignore.
  deny: []
  # Allowed, but the run waits for `sandboxrun apply`. CI workflows and git hooks wait anyway.
  review: []

# Absent inside, beside .env files, private keys and the other built-in secrets.
hide: []

# An agent's private home, with its login, lasts between runs.
home: keep

# Only the agent's own model can be reached. To let the command install packages:
# network:
#   allow: [{hosts}]

# To land changes only when the tests pass:
# checks:
#   - name: tests
#     run: [{test}]

# limits:
#   timeout: 30m
"""


def exact_pattern(path: str) -> str | None:
    """The permitting pattern for this path and no other, if there is one. A folder ends in a slash."""
    pattern = "/" + path if path.startswith(("!", "~", " ")) else path
    try:
        check_pattern(pattern)
    except ValueError:
        return None
    return None if "*" in pattern else pattern


def starter(use: str, allow: Iterable[str], names: Collection[str] = ()) -> str:
    """`names` are those at the repository's top."""
    found = [row for row in _ECOSYSTEMS if row[0] in names]
    return _TEMPLATE.format(
        use=use,
        allow="".join(f"\n    - {json.dumps(pattern, ensure_ascii=False)}" for pattern in allow),
        hosts=", ".join(dict.fromkeys(f"'{preset}'" for _, preset, _ in found)) or "'@pypi', '@npm'",
        test=found[0][2] if found else "make, test",
    )
