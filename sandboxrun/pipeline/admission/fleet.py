"""With a shared ledger: what a repository is called on every machine, and recording in two places."""

import os
import re
from collections.abc import Mapping
from contextlib import closing

from sandboxrun.judge.findings import Finding
from sandboxrun.pipeline.request import Caller
from sandboxrun.store import audit
from sandboxrun.store.ledger import BadLedger, Unreachable, open_shared
from sandboxrun.workspace.git.host import Checkout, Git, open_checkouts

_URL = r"(?!file:)[\w+]+://(?:.*@)?(?P<host>\[.*?\]|[^/:]+)(?::\d*)?(?P<path>/[^?#]*).*"
_SCP = r"(?:[^/]*@)?(?P<host>[^/:]+):(?!//)(?P<path>.*)"


def shared_scope(caller: Caller, repo: str) -> str:
    """From git's own folder, which no run can change. The origin comes first, since shallow clones know it too."""
    if chosen := caller.environ.get("SANDBOXRUN_LEDGER_SCOPE", "").strip():
        return chosen
    checkouts = open_checkouts(repo, [""], caller.environ)
    return (checkouts and _identity(checkouts[0], caller.environ)) or repo


def _identity(checkout: Checkout, environ: Mapping[str, str]) -> str | None:
    origin = dict(checkout.config).get("remote.origin.url", "")
    if remote := re.fullmatch(_URL, origin) or re.fullmatch(_SCP, origin):
        return f"{remote['host']}/{remote['path'].strip('/').removesuffix('.git')}".lower()
    if (root := _root_commit(checkout)) or not origin:
        return root
    folder = os.path.realpath(os.path.join(checkout.root, origin.removeprefix("file://")))
    git_dir = next((path for path in (f"{folder}/.git", folder) if os.path.isfile(f"{path}/HEAD")), None)
    return (git_dir and _root_commit(Git(checkout.program, folder, git_dir, environ))) or folder


def _root_commit(git: Git) -> str | None:
    """In a shallow clone, what looks like the root moves with every fetch."""
    if git.lines("rev-parse", "--is-shallow-repository") == ["true"] or not git.resolve("HEAD"):
        return None
    return git.lines("rev-list", "--first-parent", "--max-parents=0", "HEAD", "--")[0]


def append_to_both(caller: Caller, state: str, fields: Mapping[str, object], *, is_binding: bool) -> None:
    """The local record is written before the shared one commits, so a failure of either all but always leaves none."""
    is_recorded_here = False
    try:
        with closing(open_shared(state, caller.environ)) as ledger, ledger.transaction():
            ledger.append(fields)
            audit.append(state, fields)
            is_recorded_here = True
    except (BadLedger, Unreachable) as error:
        if is_binding:
            raise
        if not is_recorded_here:
            audit.append(state, fields)
        if isinstance(error, Unreachable):
            caller.notify(Finding("ledger", "warn", f"recorded on this machine only: {error.message}"))
