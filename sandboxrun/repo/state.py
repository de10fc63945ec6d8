"""Finding the repository, the user's folders, and the parts of the state folder that belong to it and to its runs."""

import hashlib
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from msgspec import Struct

from sandboxrun import log
from sandboxrun.errors import HostError, UsageError
from sandboxrun.fs import nfs
from sandboxrun.fs.durable import locked
from sandboxrun.fs.paths import ancestors, is_within
from sandboxrun.fs.tree import remove
from sandboxrun.linux.mounts import MARKER, SYSTEM_FOLDERS

WARM_COPY = "warm-copy"  # in a repository's part of the state folder
_ADVICE = "set SANDBOXRUN_STATE_DIR to a folder of your own, outside the repository"


class Location(Struct, frozen=True):
    """A repository, and the state folder that keeps its runs."""

    repo: str
    state: str

    @property
    def folder(self) -> str:
        """The repository's own part of the state folder."""
        return os.path.join(self.state, "repos", path_digest(self.repo))

    @property
    def policy_cache(self) -> str:
        return f"{self.state}/policy-trees"


class RunFolder:
    """The paths of what one run keeps in the state folder."""

    def __init__(self, folder: str) -> None:
        self.folder = folder  # named by start time and id, so that a sorted listing gives the order of the runs
        self.id = folder.rpartition("-")[2]
        # What a live run lands or shows is first copied to a folder of the same layout, inside the run's own.
        parent = os.path.dirname(folder)
        self.top = os.path.dirname(parent) if os.path.basename(parent) in ("landings", "previews") else folder
        self.repo_folder = os.path.dirname(os.path.dirname(self.top))
        self.state = os.path.dirname(os.path.dirname(self.repo_folder))
        self.warm_copy = f"{self.repo_folder}/{WARM_COPY}"
        self.files = f"{folder}/files"  # what the command wrote, each file at its own path
        self.commits = f"{folder}/commits"  # exists only if the command changed a git reference
        self.bases = f"{folder}/bases"  # the versions on which its changes build, each at its own path
        self.unmerged = f"{folder}/unmerged"  # its own version of each file that a merge has replaced in `files`
        self.commit_secrets = f"{folder}/commit-secrets.json"
        self.set_aside = f"{folder}/set-aside"  # what the command wrote and can never land, so that it is not lost
        self.outside = f"{folder}/outside"  # what it wrote outside the repository
        self.scratch = f"{folder}/scratch"  # deleted once the run has its report
        self.home = f"{self.scratch}/home"  # unless the policy keeps the home
        self.beside = f"{self.scratch}/beside"  # stands for the repository's parent, where that is in /tmp
        self.observed = f"{self.scratch}/observed.json"
        self.ignore_rules = f"{self.top}/ignore-rules"  # as they were before its first landing, if it had several
        self.withdrawn = f"{folder}/withdrawn"  # marks a landing that was undone while its run went on
        self.control = f"{self.scratch}/control"  # the socket on which a live run takes requests
        self.snapshot = f"{self.top}/scratch/snapshot"  # the user's uncommitted work at the start
        self.listing = f"{self.scratch}/listing"
        self.baseline = f"{self.scratch}/baseline.json"
        self.git_baselines = f"{self.top}/scratch/outsets.json"

    def has_begun(self) -> bool:
        """Tell whether the command was allowed to start. This is known until the scratch folder is deleted."""
        return os.path.exists(self.baseline)


def find_repository(cwd: str, named: str | None) -> str:
    """Return the folder that was named, or else the top level of the git checkout, or else the current folder."""
    cwd = os.path.realpath(cwd)
    if named is not None:
        repo = os.path.realpath(os.path.join(cwd, named))
    else:
        repo = next((folder for folder in (cwd, *ancestors(cwd)) if _is_top_level(folder)), cwd)
    if not os.path.isdir(repo):
        raise UsageError(f"{repo} is not a folder", "give --repo an existing folder")
    return repo


def is_project(repo: str, environ: Mapping[str, str]) -> bool:
    """Tell whether the folder may be a repository: it must hold neither the system nor the home folder."""
    return not (repo == "/" or repo in SYSTEM_FOLDERS or is_within(os.path.realpath(home_folder(environ)), repo))


def refuse_nesting() -> None:
    if os.path.exists(MARKER) or "SANDBOXRUN_RUN" in os.environ:
        raise UsageError("sandboxrun cannot run inside sandboxrun", "narrow the outer run with --profile instead")


def state_path(environ: Mapping[str, str], cwd: str) -> str:
    base = environ.get("XDG_STATE_HOME") or os.path.join(home_folder(environ), ".local/state")
    path = environ.get("SANDBOXRUN_STATE_DIR") or os.path.join(base, "sandboxrun")
    return os.path.realpath(os.path.join(cwd, path))


def open_state(path: str, repo: str | None = None) -> str:
    if repo and (is_within(path, repo) or is_within(repo, path)):
        raise UsageError(f"the state folder {path} and the repository overlap", _ADVICE)
    try:
        os.makedirs(path, 0o700, exist_ok=True)
        status = os.stat(path)
        if status.st_uid != os.geteuid() or status.st_mode & stat.S_ISVTX:
            raise HostError(f"the state folder {path} is not yours alone", _ADVICE)
        if status.st_mode & 0o777 != 0o700:
            os.chmod(path, 0o700)
        nfs.share_folder_locks(path)
    except OSError as error:
        raise HostError(f"cannot use the state folder {path}: {error.strerror}", _ADVICE) from None
    return path


def repository_folders(state: str) -> list[str]:
    parent = os.path.join(state, "repos")
    return [os.path.join(parent, name) for name in os.listdir(parent)] if os.path.isdir(parent) else []


def path_digest(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:20]


def config_folder(environ: Mapping[str, str]) -> str:
    base = environ.get("XDG_CONFIG_HOME") or os.path.join(home_folder(environ), ".config")
    return os.path.join(base, "sandboxrun")


def home_folder(environ: Mapping[str, str]) -> str:
    return os.path.abspath(environ.get("HOME") or os.path.expanduser("~"))


def new_id() -> str:
    return os.urandom(5).hex()


@contextmanager
def temporary_run(location: Location) -> Iterator[RunFolder]:
    """Make a folder with the layout of a run's, which is never listed and is deleted at the end."""
    run = RunFolder(f"{location.folder}/temporary/0-{new_id()}")
    os.makedirs(run.folder, 0o700)
    try:
        with locked(run.folder):  # so that `gc` can tell it from one that a crash left behind
            yield run
    finally:
        with log.best_effort(f"delete {run.folder}"):
            remove(run.folder)


def _is_top_level(folder: str) -> bool:
    return os.path.isfile(f"{folder}/.git") or os.path.exists(f"{folder}/.git/HEAD")
