"""The state folder, and each repository's part of it."""

import hashlib
import os
from collections.abc import Mapping

from sandboxrun.errors import HostError, UsageError
from sandboxrun.policy.load import home_folder
from sandboxrun.policy.patterns import is_within

_ADVICE = "set SANDBOXRUN_STATE_DIR to a folder of your own, outside the repository"


def state_path(environ: Mapping[str, str], cwd: str) -> str:
    base = environ.get("XDG_STATE_HOME") or os.path.join(home_folder(environ), ".local/state")
    return os.path.realpath(os.path.join(cwd, environ.get("SANDBOXRUN_STATE_DIR") or os.path.join(base, "sandboxrun")))


def open_state(path: str, repo: str | None = None) -> str:
    if repo and (is_within(path, repo) or is_within(repo, path)):
        raise UsageError(f"the state folder {path} and the repository overlap", _ADVICE)
    try:
        os.makedirs(path, 0o700, exist_ok=True)
        status = os.stat(path)
        if status.st_uid != os.geteuid() or status.st_mode & 0o1000:
            raise HostError(f"the state folder {path} is not yours alone", _ADVICE)
        if status.st_mode & 0o777 != 0o700:
            os.chmod(path, 0o700)
    except OSError as error:
        raise HostError(f"cannot use the state folder {path}: {error.strerror}", _ADVICE) from None
    return path


def repository_folder(state: str, repo: str) -> str:
    return os.path.join(state, "repos", hashlib.sha256(os.fsencode(repo)).hexdigest()[:20])


def repository_folders(state: str) -> list[str]:
    parent = os.path.join(state, "repos")
    return [os.path.join(parent, name) for name in os.listdir(parent)] if os.path.isdir(parent) else []
