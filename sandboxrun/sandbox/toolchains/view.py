"""Which host paths are shown outside the repository, and which of their entries are not."""

import os
from collections.abc import Callable

from msgspec import Struct, field

from sandboxrun.policy import builtin
from sandboxrun.policy.patterns import is_within
from sandboxrun.sandbox.root import SYSTEM
from sandboxrun.sandbox.wsl import windows_folders

_MAX_LINKS = 40
_SHARED = ("/tmp", "/var/tmp", "/var/lib", "/opt", "/srv", "/mnt", "/media", "/run", "/etc", "/home")
_SHARED_AT_HOME = (".local/share", ".local/state", ".config", ".cache", "Desktop", "Documents", "Downloads")
_SETTINGS = frozenset({"npmrc", "pip.conf", "uv.toml", ".condarc", "condarc", "credentials", "credentials.toml"})


class View(Struct):
    """Filled in while the host is searched. All paths are real ones."""

    home: str
    repo: str
    state: str
    shown: set[str] = set()
    hidden: set[str] = set()
    links: dict[str, str] = {}  # path -> the link's text
    searched: set[tuple[str, str]] = set()
    windows: tuple[str, ...] = field(default_factory=windows_folders)

    def is_new(self, role: str, path: str) -> bool:
        """True once, so that nothing is searched twice and wrappers that name each other end."""
        was_searched = (role, path) in self.searched
        self.searched.add((role, path))
        return not was_searched

    def is_off_limits(self, path: str) -> bool:
        """Whether a run can write there, or it is no place for a tool."""
        return (
            is_within_any(path, self.repo, self.state, "/proc", "/dev", "/sys")
            or any(name in (".ssh", ".aws", ".gnupg") for name in path.split("/"))
            or self.is_on_windows(path)
        )

    def is_on_windows(self, path: str) -> bool:
        """Under WSL, drives are at /mnt/c and the like unless they were moved."""
        return (path.startswith("/mnt/") and f"{path}/"[6:7] == "/") or is_within_any(path, *self.windows)

    def may_show(self, path: str) -> bool:
        """Not a folder that holds much else."""
        broad = (self.home, self.repo, self.state, *_SHARED, *(f"{self.home}/{name}" for name in _SHARED_AT_HOME))
        return not (path == "/" or self.is_off_limits(path) or any(is_within(folder, path) for folder in broad))

    def show(self, path: str, keeps: Callable[[str], bool] | None = None) -> None:
        """With `keeps`, only the entries whose names it accepts (`bool` for any), and no credential."""
        if is_system(path) or not self.may_show(path) or not os.access(path, os.R_OK):
            return
        self.shown.add(path)
        if keeps:
            self.hidden.update(f"{path}/{name}" for name in names_in(path) if is_credential(name) or not keeps(name))

    def follow(self, path: str) -> str | None:
        """The real path, with the links on the way made part of the view. None for one that a run could redirect."""
        real, links = resolve(path)
        if real is None or any(map(self.is_off_limits, (real, *links))):
            return None
        self.links.update(links)
        return real


def resolve(path: str) -> tuple[str | None, dict[str, str]]:
    """The real path if it exists, and each link that leads there."""
    real, pending, links = "", path.split("/")[::-1], dict[str, str]()
    for _ in range(_MAX_LINKS):
        while pending:
            name = pending.pop()
            if name == "..":
                real = real.rpartition("/")[0]
            elif name not in ("", "."):
                if os.path.islink(step := f"{real}/{name}"):
                    links[step] = text = os.readlink(step)
                    pending += text.split("/")[::-1]
                    real = "" if text.startswith("/") else real
                    break
                real = step
        else:
            return (real if os.path.exists(real) else None), links
    return None, links


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def is_within_any(path: str, *folders: str) -> bool:
    return f"{path}/".startswith(tuple(f"{folder}/" for folder in folders))


def is_system(path: str) -> bool:
    return is_within_any(path, *SYSTEM)


def is_credential(name: str) -> bool:
    return name in _SETTINGS or builtin.is_secret_name(name) or builtin.is_suspect_name(name)
