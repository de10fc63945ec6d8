"""Which host paths are shown outside the repository."""

import os
from collections.abc import Callable, Iterable

from msgspec import Struct, field

from sandboxrun.fs.host import names_in, real_path_and_links
from sandboxrun.fs.paths import is_within, is_within_any
from sandboxrun.linux.mounts import SYSTEM_FOLDERS, windows_folders
from sandboxrun.sandbox.toolchains.profile import Toolchain
from sandboxrun.secrets.files import may_hold_credentials

_SHARED = ("/tmp", "/var/tmp", "/var/lib", "/opt", "/srv", "/mnt", "/media", "/run", "/etc", "/home")
_SHARED_AT_HOME = (".local/share", ".local/state", ".config", ".cache", "Desktop", "Documents", "Downloads")


class VisibleTools(Struct):
    """The host paths to show and hide, which are collected while the host is searched. All are real paths."""

    home: str
    repo: str
    state: str
    toolchains: tuple[Toolchain, ...] = ()
    private: frozenset[str] = frozenset()  # the user's credentials
    config: str = "/etc/sandboxrun"  # our own settings, which no hint may offer
    policy_file: str | None = None  # for hints
    shown: set[str] = set()
    hidden: set[str] = set()
    links: dict[str, str] = {}  # the text of each link, by its path
    searched: set[tuple[str, str]] = set()
    windows: tuple[str, ...] = field(default_factory=windows_folders)

    def is_new(self, role: str, path: str) -> bool:
        """Return True only the first time for a path, so that wrappers that name each other cannot cause a loop."""
        was_searched = (role, path) in self.searched
        self.searched.add((role, path))
        return not was_searched

    def is_off_limits(self, path: str) -> bool:
        """Tell whether a path is one that a run can write to, or one where no tool belongs."""
        return (
            is_within_any(path, self.repo, self.state, "/proc", "/dev", "/sys")
            or any(name in (".ssh", ".aws", ".gnupg") for name in path.split("/"))
            or self.is_on_windows(path)
        )

    def is_on_windows(self, path: str) -> bool:
        """Tell whether a path is on a Windows drive, which WSL by default mounts at /mnt/c and the like."""
        return (path.startswith("/mnt/") and f"{path}/"[6:7] == "/") or is_within_any(path, *self.windows)

    def may_show(self, path: str) -> bool:
        """Tell whether a path may be shown: it is not off limits, nor a broad folder such as the home."""
        broad = (self.home, self.repo, self.state, *_SHARED, *(f"{self.home}/{name}" for name in _SHARED_AT_HOME))
        return not (path == "/" or self.is_off_limits(path) or any(is_within(folder, path) for folder in broad))

    def show(self, path: str, keeps: Callable[[str], bool] | None = None) -> None:
        """Show a path. With `keeps`, hide credentials and the entries whose names it rejects (`bool` keeps all)."""
        if is_system(path) or not self.may_show(path) or not os.access(path, os.R_OK):
            return
        self.shown.add(path)
        if keeps:
            for name in names_in(path):
                if may_hold_credentials(name) or not keeps(name):
                    self.hidden.add(f"{path}/{name}")

    def follow(self, path: str) -> str | None:
        """Return the real path and show the links on the way. Return None if it is missing or off limits."""
        real, links = real_path_and_links(path)
        if real is None or any(map(self.is_off_limits, (real, *links))):
            return None
        self.links.update(links)
        return real


def is_system(path: str) -> bool:
    return is_within_any(path, *SYSTEM_FOLDERS)


def mounts_hint(view: VisibleTools, failed: Iterable[str]) -> str | None:
    """Say which of the programs that could not be started are on the host, and how to show them."""
    from sandboxrun.sandbox.toolchains.hints import missing_programs_hint

    return missing_programs_hint(view, failed)
