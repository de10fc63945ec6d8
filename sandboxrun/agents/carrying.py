"""Choosing what is carried from the user's own settings of an agent, and saying what is left out and why."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import filter as matching
from typing import Any

from msgspec import Struct

from sandboxrun.agents.commands import Commands, LeftOut
from sandboxrun.agents.formats import parse_settings, text_of
from sandboxrun.agents.profile import Carry, expand
from sandboxrun.fs.host import head, names_in

type Keys = tuple[str, ...]  # the path to a setting in its file. With no keys, it is the whole file
_MAX_BYTES = 1 << 25
_MAX_NAMED = 12


class Setting(Struct, frozen=True):
    file: str
    keys: Keys
    value: Any


class UserFile(Struct, frozen=True):
    carry: Carry
    path: str  # below the home
    content: Any  # None if the file is damaged


def read_user_files(carried: Sequence[Carry], home: str, repo: str) -> Iterator[UserFile]:
    for carry in carried:
        folder, pattern = os.path.split(carry.file)
        for name in sorted(matching(names_in(f"{home}/{folder}"), pattern)):
            path = os.path.join(folder, name)
            try:
                content = _parsed(carry, f"{home}/{path}", repo)
            except ValueError, RecursionError:  # not logged: the error could quote a secret
                content = None
            yield UserFile(carry, path, content)


class Selection(Struct):
    """The settings that are carried, and a note on each that is not."""

    commands: Commands
    repo: str
    moves: Mapping[str, str]  # the paths that differ inside
    settings: list[Setting] = []
    notes: list[str] = []

    def add(self, file: UserFile) -> None:
        carry = file.carry
        if file.content is None:
            self.notes.append(f"all of ~/{file.path}, since it cannot be read; repair it")
        elif carry.statements:
            self._add_statements(file)
        elif carry.is_whole:
            self._take(file, (), file.content, self._plain)
        else:
            self._add_keys(file)

    def _add_keys(self, file: UserFile) -> None:
        carry = file.carry
        for paths, admit in (
            (_key_paths(carry.keys, self.repo), self._plain),
            (_key_paths(carry.commands, self.repo), self._command),
            ([(*path, "*") for path in _key_paths(carry.servers, self.repo)], self._server),
        ):
            for keys, value in _values_at(file.content, paths):
                self._take(file, keys, value, admit)
        listed = [*_carried_paths(carry, self.repo), *_key_paths(carry.outside, self.repo)]
        if others := list(_unlisted(file.content, listed)):
            more = f" and {len(others) - _MAX_NAMED} more" if others[_MAX_NAMED:] else ""
            reason = "only the model, deny rules, status line, key bindings and MCP servers are carried"
            self.notes.append(f"{', '.join(others[:_MAX_NAMED])}{more} in ~/{file.path}, since {reason}")

    def _take(self, file: UserFile, keys: Keys, value: Any, admit: Callable[[Any, str, UserFile], Any]) -> None:
        where = f"{'.'.join(keys) or 'the settings'} in ~/{file.path}"
        try:
            if self.commands.screen.in_setting([key for key in keys if key != self.repo]):
                where = f"a setting in ~/{file.path}"
                raise LeftOut("its name holds a secret")
            value = self._moved(admit(value, where, file))
            self.settings.append(Setting(file.path, tuple(map(self._moved, keys)), value))
        except LeftOut as reason:
            self.notes.append(f"{where}, since {reason}")

    def _plain(self, value: Any, where: str, file: UserFile) -> Any:
        """Return a setting without those of its entries that hold a secret. The other entries are still carried."""
        holds_secret = self.commands.screen.in_setting
        if isinstance(value, dict):
            entries = {key: item for key, item in value.items() if not holds_secret(_own_part(key, item))}
            kept: Any = {key: self._plain(item, where, file) for key, item in entries.items()}
        elif isinstance(value, list):
            kept = [self._plain(item, where, file) for item in value if not holds_secret(item)]
        elif holds_secret(value):
            raise LeftOut("it holds a secret")
        elif isinstance(value, str) and value in file.carry.unasked:
            self.notes.append(f"the rules of {where} that ask first, since the agent runs without prompts")
            return file.carry.unasked[value]
        else:
            return value
        if len(kept) < len(value):
            self.notes.append(f"an entry of {where}, since it holds a secret")
        return kept

    def _command(self, value: Any, where: str, file: UserFile) -> Any:
        return self.commands.command(value)

    def _server(self, value: Any, where: str, file: UserFile) -> Any:
        server, lost = self.commands.server(value)
        if lost:
            self.notes.append(f"{', '.join(lost)} of {where}, since no secret gets inside")
        return server

    def _add_statements(self, file: UserFile) -> None:
        """Carry a file of code. A statement starts at the left margin, and its later lines are indented or close it."""
        statements = re.split(r"(?m)^(?=\w+ *\(|\w+ +=|(?:def|for|if) )", re.sub(r"(?m)^\s*#.*", "", file.content))
        wanted = [each for each in statements if re.search(file.carry.statements, each) or not each.strip()]
        if len(wanted) < len(statements):
            self.notes.append(f"the rules in ~/{file.path} that allow or ask, since the agent runs without prompts")
        kept = [each for each in wanted if not self.commands.screen.in_setting(re.sub(r'["\',\[\]]', " ", each))]
        if len(kept) < len(wanted):
            self.notes.append(f"a rule in ~/{file.path}, since it holds a secret")
        self.settings.append(Setting(file.path, (), self._moved("".join(kept))))

    def _moved(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._moved(key): self._moved(item) for key, item in value.items()}
        if isinstance(value, list):
            return [*map(self._moved, value)]
        if isinstance(value, str) and self.moves:
            paths = "|".join(map(re.escape, sorted(self.moves, key=len, reverse=True)))
            return re.sub(rf"(?<![\w.-])(?:{paths})(?![\w.-])", lambda found: self.moves[found[0]], value)
        return value


def _parsed(carry: Carry, path: str, repo: str) -> Any:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    data = head(path, _MAX_BYTES)
    if carry.statements:
        return text_of(data)
    content = parse_settings(path, data)
    _check_depth(content)
    if not isinstance(content, dict | list if carry.is_whole else dict):
        return None
    return _only(content, _carried_paths(carry, repo)) if carry.is_state else content


def _check_depth(value: Any, room: int = 40) -> None:
    if not room:
        raise ValueError("it is nested too deeply")
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_depth(item, room - 1)


def _own_part(key: str, item: Any) -> Any:
    return key if isinstance(item, dict | list) else {key: item}


def _key_paths(patterns: Sequence[str], repo: str) -> list[Keys]:
    return [tuple(expand(key, {"repo": repo}) for key in pattern.split(".")) for pattern in patterns]


def _carried_paths(carry: Carry, repo: str) -> list[Keys]:
    return _key_paths((*carry.keys, *carry.commands, *carry.servers), repo)


def _below(paths: Sequence[Keys], key: str) -> list[Keys]:
    return [path[1:] for path in paths if path[0] in (key, "*")]


def _values_at(content: Any, paths: Sequence[Keys], at: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if () in paths:
        yield at, content
    elif paths and isinstance(content, dict):
        for key, value in content.items():
            yield from _values_at(value, _below(paths, key), (*at, key))


def _only(content: Any, paths: Sequence[Keys]) -> Any:
    if () in paths or not isinstance(content, dict):
        return content
    return {key: _only(value, below) for key, value in content.items() if (below := _below(paths, key))}


def _unlisted(content: Any, paths: Sequence[Keys], at: Keys = ()) -> Iterator[str]:
    """Yield the dotted name of each setting that is not among the keys in `paths`, and so is not carried."""
    if paths and () not in paths and isinstance(content, dict):
        for key, value in content.items():
            if not key.startswith("$") and value not in ([], {}):
                yield from _unlisted(value, _below(paths, key), (*at, key))
    elif () not in paths:
        yield ".".join(at)
