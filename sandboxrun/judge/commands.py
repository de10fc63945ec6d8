"""`commands.deny` and `commands.allow`. A rule is a program, its subcommand, then flags anywhere."""

from collections.abc import Iterator, Sequence

from sandboxrun.fs.paths import name_of
from sandboxrun.judge.findings import Finding
from sandboxrun.policy.schema import Policy

# Flags that take the next word. For a program that is not listed, any flag before the subcommand might.
_TAKES_VALUE = {
    "git": frozenset("-C -c --git-dir --work-tree --namespace --config-env -m --message -F --file".split()),  # noqa: SIM905
}
_SAME_FLAGS = {
    "": (("--force", "-f"),),
    "git commit": (("--no-verify", "-n"),),
}


def judge_command(policy: Policy, path: str, argv: Sequence[str], *, is_wrapped: bool = False) -> Finding | None:
    """Return the refusal of a command, if any. `is_wrapped` marks the run's own, which no allowlist needs to name."""
    program = name_of(path)
    claimed = argv[0].rpartition("/")[2] if argv else program
    for rule in policy.commands.deny:
        if any(matches(rule.value, name, argv[1:]) for name in {program, claimed}):
            return Finding(rule.key, "refuse", f"'{rule.value}' is denied, and did not start", None, rule.source)
    for allowed in () if is_wrapped else policy.commands.allow:
        if not any(matches(pattern, program, argv[1:]) for pattern in allowed.value):
            message = f"{program} is not in commands.allow, and did not start"
            return Finding("commands.allow", "refuse", message, None, allowed.source)
    return None


def matches(pattern: str, program: str, arguments: Sequence[str]) -> bool:
    name, *words = pattern.split()
    name = name_of(name)
    if name == "git" and program.startswith("git-"):
        program, arguments = "git", [program[4:], *arguments]
    if program != name:
        return False
    subcommand = [word for word in words if not word.startswith("-")]
    same = (*_SAME_FLAGS[""], *_SAME_FLAGS.get(" ".join([name, *subcommand]), ()))
    given = list(_flags(name, arguments))
    for wanted in (word for word in words if word.startswith("-")):
        is_cluster = wanted[1:].isalpha() and wanted not in given
        for flag in [f"-{letter}" for letter in wanted[1:]] if is_cluster else [wanted]:
            spellings = next((group for group in same if flag in group), [flag])
            if not any(_is_spelling(word, spelling) for word in given for spelling in spellings):
                return False
    return _begins_with(name, arguments, subcommand)


def _begins_with(name: str, arguments: Sequence[str], subcommand: Sequence[str]) -> bool:
    rest, previous = list(subcommand), ""
    for word in arguments:
        is_value = previous in _TAKES_VALUE.get(name, ())
        may_be_value = name not in _TAKES_VALUE and previous.startswith(("-", "+")) and "=" not in previous
        previous = "" if is_value else word
        if rest and not is_value and not word.startswith(("-", "+")):
            if word == rest[0]:
                del rest[0]
            elif not may_be_value:
                return False
    return not rest


def _flags(name: str, arguments: Sequence[str]) -> Iterator[str]:
    words = iter(arguments)
    for word in words:
        if word == "--":
            return
        if word.startswith("-"):
            yield word
        if word in _TAKES_VALUE.get(name, ()):
            next(words, None)


def _is_spelling(word: str, flag: str) -> bool:
    """Tell whether the word gives the flag. A short flag may be in a cluster, and a long one shortened or with `=`."""
    if flag.startswith("--"):
        return word == flag or (len(stem := word.partition("=")[0]) > 3 and flag.startswith(stem))
    return word == flag or (len(flag) == 2 and word[1:].isalpha() and flag[1] in word)
