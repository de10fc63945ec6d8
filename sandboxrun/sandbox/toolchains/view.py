"""Which host paths are shown outside the repository, and the hints that would show what is missing."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from os.path import basename, dirname

from msgspec import Struct, field

from sandboxrun.fs.host import head, is_program, names_in, real_path_and_links
from sandboxrun.fs.paths import is_within, is_within_any
from sandboxrun.linux.mounts import SYSTEM_FOLDERS, Bind, Mount, windows_folders
from sandboxrun.policy.hints import grant_hint
from sandboxrun.sandbox.toolchains.profile import Toolchain
from sandboxrun.secrets.files import may_hold_credentials
lazy from sandboxrun.sandbox.toolchains.candidates import holds_credentials, is_script_with_credentials

_SHARED = ("/tmp", "/var/tmp", "/var/lib", "/opt", "/srv", "/mnt", "/media", "/run", "/etc", "/home")
_SHARED_AT_HOME = (".local/share", ".local/state", ".config", ".cache", "Desktop", "Documents", "Downloads")
_MAX_PATHS, _MAX_NAMED = 1000, 3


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
        """Show a path of the host to the command.

        With `keeps`, hide each entry that may hold credentials or whose name it rejects. Pass `bool` to reject none.
        """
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
    """Say how to show the programs that could not be started. The command chose the paths, so distrust them."""
    paths = [path for path in dict.fromkeys(failed) if path.startswith("/") and "\0" not in path][:_MAX_PATHS]
    absent = list(dict.fromkeys(program for path in paths for program in _missing_programs(view, path)))[:_MAX_NAMED]
    if not absent:
        return None
    needed = dict.fromkeys(path for program in absent for path in _paths_to_mount(view, program))
    hints = (grant_hint("mount", path, view.policy_file) for path in needed)
    return f"not in the sandbox: {', '.join(absent)}; {'; and '.join(hints)}"


def linked_packages_hint(view: VisibleTools, mounts: Iterable[Mount]) -> str | None:
    """Say how to show what the repository's node_modules links to, unless one of the mounts shows it."""
    real = os.path.realpath(f"{view.repo}/node_modules")
    shown = (os.path.realpath(mount.target) for mount in mounts if isinstance(mount, Bind) and not mount.writable)
    if not os.path.isdir(real) or is_within_any(real, view.repo, *shown):
        return None
    problem = f"node_modules links to {real}, which is not in the sandbox"
    if basename(real) == "node_modules" and _may_offer(view, real):
        return f"{problem}; {grant_hint('mount', real, view.policy_file)}"
    return f"{problem} and may hold secrets; install the packages in this checkout instead"


def _missing_programs(view: VisibleTools, path: str) -> Iterator[str]:
    real, links = real_path_and_links(path)
    if real and view.is_off_limits(real) and (line := re.match(rb"#! *(/[^\s\0]+)", head(real, 256))):
        real, links = real_path_and_links(os.fsdecode(line[1]))  # a script of the repository lacks its interpreter
    if real and is_program(real) and not may_hold_credentials(basename(real)) and not _is_private(view, real):
        for step in (real, *filter(os.path.isfile, links)):
            if not (is_system(step) or step.startswith("/etc/")) and _may_offer(view, step):
                yield step


def _paths_to_mount(view: VisibleTools, program: str) -> list[str]:
    """Return the narrowest paths that are likely to be enough to run the program."""
    folder = dirname(program)
    prefix = dirname(folder)
    if basename(folder) != "bin" or not os.path.isdir(f"{prefix}/lib") or not view.may_show(prefix):
        return [program]
    if _may_offer(view, prefix):
        return [prefix]
    return [program, *[f"{prefix}/lib"] * _may_offer(view, os.path.realpath(f"{prefix}/lib"))]


def _may_offer(view: VisibleTools, path: str) -> bool:
    if not view.may_show(path) or _is_private(view, path) or may_hold_credentials(basename(path)):
        return False
    return not (holds_credentials(path, view.state) if os.path.isdir(path) else is_script_with_credentials(path))


def _is_private(view: VisibleTools, path: str) -> bool:
    return any(is_within(path, each) or is_within(each, path) for each in (*view.private, view.config))
