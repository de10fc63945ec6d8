"""Path patterns. To be safe, patterns that permit are matched narrowly, and patterns that forbid are matched widely."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import takewhile

lazy from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

from sandboxrun.fs.paths import is_within, parent_of
from sandboxrun.policy.keys import Rule
from sandboxrun.policy.text import nfc


class _AllowPattern:
    def __init__(self, rule: Rule[str], is_folder: Callable[[str], bool]) -> None:
        self.rule = rule
        self.names = components(rule.value)
        self.is_tree = rule.value.endswith("/")
        while self.names and self.names[-1] == "**":
            self.names.pop()
            self.is_tree = True
        self.literal = None if "*" in "".join(self.names) else "/".join(self.names)
        self.is_tree = self.is_tree or bool(self.literal and is_folder(self.literal))

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        return re.compile(_path_regex(self.names))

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
        return any(re.fullmatch(_path_regex(parents[: n + 1]), folder + "/") for n in range(len(parents)))


class AllowPatterns:
    """Patterns that permit. They start at the repository's top, are case-sensitive, and know only `*` and `**`."""

    def __init__(self, rules: Iterable[Rule[str]], is_folder: Callable[[str], bool], source: str | None = None) -> None:
        self.source = source
        self._patterns = [_AllowPattern(rule, is_folder) for rule in rules]
        self.literals = frozenset(pattern.literal for pattern in self._patterns if pattern.literal)

    def match(self, path: str, is_dir: bool = False) -> Rule[str] | None:
        for pattern in self._patterns:
            if pattern.matches(path, is_dir):
                return pattern.rule
        return None

    def covers(self, folder: str) -> bool:
        """Tell whether everything that the folder could hold is permitted."""
        trees = (pattern for pattern in self._patterns if pattern.is_tree)
        return any(pattern.matches(folder, True) if folder else pattern.literal == "" for pattern in trees)

    def leads_through(self, folder: str) -> bool:
        """Tell whether a permitted path could lie below the folder."""
        return any(pattern.leads_through(folder) for pattern in self._patterns)

    def spells_out(self, path: str, within: str) -> bool:
        """Tell whether a pattern without wildcards names the path, or a folder above it that is inside `within`."""
        return any(p.literal and is_within(p.literal, within) and p.matches(path, False) for p in self._patterns)


class DenyPatterns:
    """Patterns as in .gitignore, so a match on a folder covers its content. Unicode normalization is ignored."""

    def __init__(self, rules: Iterable[Rule[str]], *, mind_case: bool = False) -> None:
        self.rules = tuple(rules)
        self._flags = re.DOTALL if mind_case else re.DOTALL | re.IGNORECASE
        self._folders: dict[str, Rule[str] | None] = {"": None}
        self._clues = tuple({_clue(rule.value) for rule in self.rules})

    @cached_property
    def _regexes(self) -> list[tuple[re.Pattern[str], Rule[str]]]:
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
        if subject.isascii() and not any(map(subject.lower().__contains__, self._clues)):
            return None  # this is most paths, and spares many runs the import of pathspec, which takes 8 ms
        other = nfc(subject)
        for regex, rule in self._regexes:
            if regex.search(subject) or (other != subject and regex.search(other)):
                return rule
        return None

    def reaches(self, folder: str) -> bool:
        """Tell whether anything in the folder could match."""
        folder = nfc(folder).lower()
        return any(is_within(folder, stem) or is_within(stem, folder) for stem in self._stems)

    @cached_property
    def _stems(self) -> set[str]:
        """The deepest path of each pattern that contains all of its matches."""
        anchored = (rule.value.rstrip("/") if "/" in rule.value.rstrip("/") else "" for rule in self.rules)
        stems = (re.sub(r"[^/]*[*?[\\].*", "", pattern) for pattern in anchored)
        return {nfc(stem).removeprefix("./").strip("/").lower() for stem in stems}


def components(pattern: str) -> list[str]:
    return pattern.strip("/").removeprefix("./").split("/")


def matches_wildcards(pattern: str, text: str) -> bool:
    """Match a file name, a variable's name or a content type against a pattern in which `*` is any text."""
    if "*" not in pattern:
        return pattern == text
    return bool(re.fullmatch(_glob_regex(pattern, ".*"), text, re.DOTALL))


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


def _clue(pattern: str) -> str:
    """Return text, in lower case, that every ASCII path which matches a forbidding pattern contains."""
    if not pattern.isascii() or "[" in pattern or "\\" in pattern:
        return ""
    return max(re.split("[*?/ !]", pattern.removeprefix("./").lower()), key=len)


def _glob_regex(text: str, wildcard: str) -> str:
    """Translate text in which only `*` is special into a regular expression. This is the one glob compiler."""
    return wildcard.join(map(re.escape, text.split("*")))


def _path_regex(names: Iterable[str]) -> str:
    """Build a regular expression that matches these components, each followed by a slash."""
    return "".join("(?:[^/]+/)*" if name == "**" else _glob_regex(name, "[^/]*") + "/" for name in names)
