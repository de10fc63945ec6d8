"""Making the user's status line and MCP servers work inside, or saying why they cannot."""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from msgspec import Struct

from sandboxrun.agents.profile import Profile, runner_registry
from sandboxrun.agents.screening import SCRIPT_ENDINGS, URL, Screen, named_texts
from sandboxrun.agents.settings import SharingBounds, shared_mounts
from sandboxrun.fs.host import head, is_program, names_in
from sandboxrun.fs.paths import is_within, is_within_any
from sandboxrun.judge import builtin
from sandboxrun.linux.mounts import Bind, Mount
from sandboxrun.network.destinations import permit_for
from sandboxrun.network.plan import NetworkPlan
from sandboxrun.policy.hints import GrantKind, grant_hint
from sandboxrun.policy.hosts import Destination, entry_for, parse_destination
from sandboxrun.policy.presets import PRESETS
from sandboxrun.policy.schema import Policy
from sandboxrun.repo.state import home_folder
from sandboxrun.secrets.files import may_hold_credentials
from sandboxrun.secrets.variables import is_secret_variable

_MAX_BYTES, _MAX_FILES = 1 << 24, 500
_VARIABLE_KEYS = ("env", "environment")
_PACKAGE_FILES = ("package.json", "pyproject.toml")


class LeftOut(Exception):
    """The reason why a setting is not carried."""


class Commands(Struct, kw_only=True):
    profile: Profile
    policy: Policy
    network: NetworkPlan
    environ: Mapping[str, str]
    bounds: SharingBounds
    screen: Screen
    inside: str  # the private home
    mounts: dict[str, Mount] = {}  # the scripts of the commands that were admitted, by their targets

    def server(self, server: Any) -> tuple[Any, list[str]]:
        """Return an MCP server's entry as it is carried, and the names of the secret variables that it lost."""
        if not isinstance(server, dict):
            raise LeftOut("it is not a table of settings")
        unknown = (key for key, value in server.items() if value and key not in self.profile.server_keys)
        if key := next((key for key in unknown if is_secret_variable(key) or "header" in key.lower()), None):
            raise LeftOut(f"it signs in by `{key}`, and no secret gets inside")
        kept, lost = {key: value for key, value in server.items() if key in self.profile.server_keys}, []
        for key in _VARIABLE_KEYS:
            if isinstance(variables := kept.get(key), dict):
                lost += [name for name, value in variables.items() if self.screen.in_setting({name: value})]
                kept[key] = {name: value for name, value in variables.items() if name not in lost}
        given = {*self.policy.env.pass_[0].values, *self.policy.env.set, *self.network.variables}
        for name in re.findall(r"(?:\$\{?|\{env:)([A-Z_][A-Z0-9_]*)", str(kept)):
            if is_secret_variable(name) and name not in given:
                raise self._blocked(f"it needs the secret in {name}", "env", name)
        return self.command(kept), lost

    def command(self, setting: Any) -> Any:
        """Return a setting that names a command or a URL, once all that it needs is inside."""
        if self.screen.in_setting(setting):
            raise LeftOut("it holds a secret")
        lines = [text for _, text in named_texts(setting)]
        for host in self._missing_hosts(" ".join(lines)):
            raise self._blocked(f"it needs {host}, which is not allowed", "host", host)
        mounts = [mount for line in lines for path in self._paths_in(line) for mount in self._mounts_for(path)]
        self.mounts |= {mount.target: mount for mount in mounts}
        return setting

    def _blocked(self, reason: str, kind: GrantKind, value: str) -> LeftOut:
        return LeftOut(f"{reason}; {grant_hint(kind, value, self.network.policy_file)}")

    def _missing_hosts(self, text: str) -> Iterator[str]:
        has_mirror = any(re.search("(?i)registry|index", name) for name in self.policy.env.set)
        preset = None if has_mirror else runner_registry(text)
        if preset and not permit_for(self.network, Destination(PRESETS[preset][0], 443)):
            yield preset
        for url in re.findall(URL, text):
            if found := re.match(r"(?:http|ws)(s?)://(?:[^/?#]*@)?([^/?#${]+)(?![^/?#])", url):
                try:
                    to = parse_destination(found[2], 443 if found[1] else 80)
                except ValueError:
                    raise LeftOut("its URL cannot be read") from None
                if not permit_for(self.network, to):
                    yield entry_for(to)

    def _paths_in(self, line: str) -> Iterator[str]:
        """Yield the existing paths that a line names in the user's home, relative to it."""
        home = home_folder(self.environ)
        start = rf"""(?:~|\$HOME"?|\$\{{HOME\}}"?|\{{env:HOME\}}|{re.escape(home)})/"""
        for pattern in (r"""([^\s"';&|<>(){}:]+)""", r"""([^"']+)"""):  # the second is for names with spaces
            paths = map(os.path.normpath, re.findall(start + pattern, line))
            yield from (path for path in paths if not path.startswith("..") and os.path.exists(f"{home}/{path}"))

    def _mounts_for(self, path: str) -> Iterator[Mount]:
        home = home_folder(self.environ)
        source, real = f"{home}/{path}", os.path.realpath(f"{home}/{path}")
        listed = [os.path.realpath(re.sub("^~", lambda _: home, rule.value)) for rule in self.policy.mounts]
        is_on_path = os.path.dirname(source) in self.environ.get("PATH", "").split(":")
        if is_on_path or is_within(source, self.bounds.repo) or is_within_any(real, *listed):
            return
        if is_within_any(path, *self.profile.share, *(carry.file for carry in self.profile.carry)):
            return
        folder = self.profile.folder
        holds_folder = folder and is_within(os.path.realpath(f"{home}/{folder}"), real)
        if holds_folder or may_hold_credentials(os.path.basename(path)) or not self.bounds.may_show(real):
            raise LeftOut(f"it needs ~/{path}, which is private")
        if not (folder and is_within(path, folder) and (_is_script(real) or _is_package(real))):
            if folder and os.path.dirname(path) == folder and not os.path.isdir(real):
                raise LeftOut(f"it needs ~/{path}, which is no script")
            raise self._blocked(f"it needs ~/{path}, which is not in the sandbox", "mount", f"~/{path}")
        if self._holds_secret(real):
            raise LeftOut(f"its script ~/{path} holds a secret")
        yield from self._script_mounts(_package_of(home, folder, path))
        if os.path.dirname(path) == folder:  # the other scripts there come only if this one names them
            text = os.fsdecode(head(real, _MAX_BYTES))
            for name in names_in(f"{home}/{folder}"):
                other = os.path.realpath(f"{home}/{folder}/{name}")
                if os.path.splitext(name)[0] in text and _is_script(other) and not self._holds_secret(other):
                    yield from self._script_mounts(f"{folder}/{name}")

    def _script_mounts(self, path: str) -> Iterator[Mount]:
        """Show a script or the folder of one, less the files there that hold a secret."""
        source, target = f"{home_folder(self.environ)}/{path}", f"{self.inside}/{path}"
        real = os.path.realpath(source)
        if len(files := list(islice(_files_below(real), _MAX_FILES + 1))) > _MAX_FILES:
            raise LeftOut(f"~/{path} has too many files to search for secrets")
        mounts = list(shared_mounts(source, target, self.bounds, follow=False))
        yield from mounts
        if mounts and isinstance(mounts[0], Bind):
            masked = [mount.target for mount in mounts[1:]]
            targets = (target + file.removeprefix(real) for file in files if self._holds_secret(file))
            yield from (Bind("/dev/null", each) for each in targets if not is_within_any(each, *masked))

    def _holds_secret(self, file: str) -> bool:
        data = head(file, _MAX_BYTES)
        return len(data) == _MAX_BYTES or self.screen.in_file(file, data)


def _is_script(path: str) -> bool:
    return os.path.isfile(path) and (is_program(path) or path.endswith((*SCRIPT_ENDINGS, ".sh", ".bash", ".zsh")))


def _is_package(path: str) -> bool:
    return any(os.path.isfile(f"{path}/{name}") for name in _PACKAGE_FILES)


def _package_of(home: str, folder: str, script: str) -> str:
    """Return what a script may import from: its package, or else its folder. The agent's own folder is never shown."""
    names = script.removeprefix(f"{folder}/").split("/")
    above = [os.path.join(folder, *names[:count]) for count in range(1, len(names) + 1)]
    is_link = os.path.islink(f"{home}/{script}")
    return next((path for path in above if _is_package(f"{home}/{path}")), script if is_link else above[-2:][0])


def _files_below(top: str) -> Iterator[str]:
    """Yield the regular files, less those of installed packages."""
    for folder, folders, files in os.walk(top):
        folders[:] = [name for name in folders if name not in (*builtin.LITTER, ".git", "node_modules", ".venv")]
        yield from (f"{folder}/{name}" for name in files if not os.path.islink(f"{folder}/{name}"))
