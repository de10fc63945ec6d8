"""Telling git's undoing of the user's uncommitted work from an ordinary edit of it."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

_TAKE_A_VALUE = ("-C", "-c", "--git-dir", "--work-tree", "--namespace")


class Usage(Struct, frozen=True):
    """What the command did with git."""

    resets: bool = False  # tracked files
    cleans: bool = False  # untracked ones


def git_calls(commands: Iterable[Sequence[str]]) -> list[Sequence[str]]:
    """The subcommand and arguments of each."""
    calls = []
    for argv in commands:
        if argv and argv[0].rpartition("/")[2] == "git":
            at = 1
            while at < len(argv) and argv[at].startswith("-"):
                at += 2 if argv[at] in _TAKE_A_VALUE else 1
            calls.append(argv[at:] or [""])
    return calls


def usage_of(calls: Sequence[Sequence[str]], *, has_stashed: bool) -> Usage:
    """`has_stashed` is for a stash that was not popped. The calls that git stash itself makes do not count."""
    own = [call for call in calls if "--no-recurse-submodules" not in call and ":/" not in call[3:]]
    return Usage(has_stashed or any(map(_resets, own)), has_stashed or any(call[0] == "clean" for call in own))


def _resets(call: Sequence[str]) -> bool:
    name, words = call[0], set(call[1:])
    if name in ("checkout", "switch", "reset") and words & {"-f", "--force", "--discard-changes", "--hard"}:
        return True
    return (name == "checkout" and not words & {"-b", "-B"}) or (name == "restore" and "--staged" not in words)


def undoes(known: bytes | None, mine: bytes | None, result: bytes | None, usage: Usage) -> bool:
    """Whether the result goes back from the user's file to a version that git knows. None is no file."""
    if result is None or known is None:
        return usage.resets and result is None and known is None
    if result == known:
        return mine != known or usage.resets
    # Reset, and then edited: nothing that the user added is left, and all that they removed is back.
    before, user, after = (set((text or b"").splitlines()) for text in (known, mine, result))
    return usage.resets and before != user and after.isdisjoint(user - before) and before - user <= after
