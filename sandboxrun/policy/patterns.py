"""Path patterns. Each list is read the safe way: permitting ones narrowly, forbidding ones widely."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import takewhile

from sandboxrun.fs.paths import is_within, parent_of
from sandboxrun.policy.keys import Rule
from sandboxrun.policy.text import nfc


def components(pattern: str) -> list[str]:
    return pattern.strip("/").removeprefix("./").split("/")


def _wildcards(text: str, wildcard: str) -> str:
    """Translate text in which only `*` is special into a regular expression. This is the one glob compiler."""
    return wildcard.join(map(re.escape, text.split("*")))


def _expression(names: Iterable[str]) -> str:
    """Build a regular expression that matches these components, each followed by a slash."""
    return "".join("(?:[^/]+/)*" if name == "**" else _wildcards(name, "[^/]*") + "/" for name in names)


def matches_wildcards(pattern: str, text: str) -> bool:
    """Match a file name, a variable's name or a content type against a pattern in which `*` is any text."""
    return re.fullmatch(_wildcards(pattern, ".*"), text, re.DOTALL) is not None if "*" in pattern else pattern == text


def patterns_overlap(one: str, other: str) -> bool:
    """Return False only where no path can match both patterns, each read from the repository's top."""
    first, second = ("/".join(takewhile(set("*?[").isdisjoint, components(pattern))) for pattern in (one, other))
    if "*" in one and "**" not in one and "/" not in one and "/" in second:
        return False  # `*.py` matches only at the top
    return is_within(first, second) or is_within(second, first)


def check_pattern(pattern: str) -> None:
    """Raise ValueError, with the fix, for a pattern that could only mislead."""
    names = components(pattern)
    if pattern.startswith("!"):
        raise ValueError("there is no '!'; put exceptions under write.deny")
    if pattern.startswith("~/") or ".." in names:
        raise ValueError("it leaves the repository; write it from the repository's top, such as src/")
    if pattern.strip("/") in ("", "."):
        raise ValueError("it names nothing; write '**' for the whole repository")
    if "" in names or "." in names:
        raise ValueError("it has an empty or '.' component; remove that")
    if pattern != pattern.strip() or not pattern.isprintable():
        raise ValueError("it has an invisible character, or a space at one end; remove that")
    if re.search(r"\\(?![][*?#! ])", pattern):
        raise ValueError("folders are separated by /, not \\")
    if re.search(r"(?<!\{)\{[^{}]*,[^{}]*\}", pattern):
        raise ValueError("braces are not expanded; list each alternative")
    if any("**" in name and name != "**" for name in names):
        raise ValueError("'**' must be a whole component, as in src/**/*.py")


class _AllowPattern:
    def __init__(self, rule: Rule[str], is_folder: Callable[[str], bool]) -> None:
        self.rule = rule
        self.names = components(rule.value)
        self.is_tree = rule.value.endswith("/")
        while self.names and self.names[-1] == "**":
            self.names.pop()
            self.is_tree = True
        self.literal = None if any("*" in name for name in self.names) else "/".join(self.names)
        self.is_tree = self.is_tree or bool(self.literal and is_folder(self.literal))

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        return re.compile(_expression(self.names))

    def matches(self, path: str, is_dir: bool) -> bool:
        if self.literal is None:
            if self.is_tree:
                return self._regex.match(path + "/" if is_dir else path) is not None
            return self._regex.fullmatch(path + "/") is not None
        if path == self.literal:
            return is_dir == self.is_tree
        return self.is_tree and is_within(path, self.literal)

    def leads_through(self, folder: str) -> bool:
        parents = self.names if self.is_tree else self.names[:-1]
        return any(re.fullmatch(_expression(parents[: n + 1]), folder + "/") for n in range(len(parents)))


class AllowPatterns:
    """Anchored at the top, and minding case. Only `*` and `**` are special."""

    def __init__(self, rules: Iterable[Rule[str]], is_folder: Callable[[str], bool], source: str | None = None) -> None:
        self.source = source
        self._permits = [_AllowPattern(rule, is_folder) for rule in rules]
        self.literals = frozenset(permit.literal for permit in self._permits if permit.literal)

    def match(self, path: str, is_dir: bool = False) -> Rule[str] | None:
        for permit in self._permits:
            if permit.matches(path, is_dir):
                return permit.rule
        return None

    def covers(self, folder: str) -> bool:
        """Whether all that the folder could hold is permitted."""
        trees = (permit for permit in self._permits if permit.is_tree)
        return any(permit.matches(folder, True) if folder else permit.literal == "" for permit in trees)

    def leads_through(self, folder: str) -> bool:
        """Whether a permitted path could lie below the folder."""
        return any(permit.leads_through(folder) for permit in self._permits)

    def spells_out(self, path: str, within: str) -> bool:
        """Whether a pattern with no wildcard names the path, or a folder of it no higher than `within`."""
        return any(p.literal and is_within(p.literal, within) and p.matches(path, False) for p in self._permits)


class DenyPatterns:
    """As in .gitignore: a match on a folder takes all in it. An accent matches however it is stored."""

    def __init__(self, rules: Iterable[Rule[str]], *, mind_case: bool = False) -> None:
        self.rules = tuple(rules)
        self._flags = re.DOTALL if mind_case else re.DOTALL | re.IGNORECASE
        self._folders: dict[str, Rule[str] | None] = {"": None}

    @cached_property
    def _regexes(self) -> list[tuple[re.Pattern[str], Rule[str]]]:
        from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

        regexes = []
        for rule in self.rules:
            pattern = re.sub(r"^#", r"\\#", re.sub(r"^\./", "/", rule.value))
            # Brackets are a character class to git, and part of a name to whoever wrote app/[id].tsx: take both.
            spellings = {pattern, re.sub(r"(?<!\\)([][])", r"\\\1", pattern)}
            for spelling in spellings | set(map(nfc, spellings)):
                if expression := GitIgnoreSpecPattern.pattern_to_regex(spelling)[0]:
                    regexes.append((re.compile(expression, self._flags), rule))
        return regexes

    def match(self, path: str, is_dir: bool = False) -> Rule[str] | None:
        if not self.rules:
            return None
        parent = parent_of(path)
        if parent not in self._folders:
            self._folders[parent] = self.match(parent, True)
        if rule := self._folders[parent]:
            return rule
        subject = path + "/" if is_dir else path
        other = nfc(subject)
        for regex, rule in self._regexes:
            if regex.search(subject) or (other != subject and regex.search(other)):
                return rule
        return None

    def reaches(self, folder: str) -> bool:
        """Whether anything in the folder could match."""
        folder = nfc(folder).lower()
        return any(is_within(folder, stem) or is_within(stem, folder) for stem in self._stems)

    @cached_property
    def _stems(self) -> set[str]:
        """For each pattern, the deepest path that holds all its matches."""
        anchored = (rule.value.rstrip("/") if "/" in rule.value.rstrip("/") else "" for rule in self.rules)
        stems = (re.sub(r"[^/]*[*?[\\].*", "", pattern) for pattern in anchored)
        return {nfc(stem).removeprefix("./").strip("/").lower() for stem in stems}
