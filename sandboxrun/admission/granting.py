"""Changing the grants that are stored for a repository."""

import os
from collections.abc import Callable

from sandboxrun.audit.trail import record_maintenance
from sandboxrun.caller import Caller
from sandboxrun.errors import UsageError
from sandboxrun.fs import stored
from sandboxrun.fs.durable import locked
from sandboxrun.fs.host import login_name
from sandboxrun.fs.paths import is_within
from sandboxrun.policy.grants import UserGrants, grants_file, load_grants, resolve_grant, validate_grants
from sandboxrun.policy.hints import GrantKind
from sandboxrun.repo.state import Location


def add_grant(caller: Caller, kind: GrantKind, value: str) -> UserGrants:
    location = caller.open_location()
    added = validate_grants(UserGrants(**{kind: (value,)}), caller.cwd, location, caller.environ)
    _change(caller, location, "allow", added, lambda grants: grants | added)
    return added


def remove_grant(caller: Caller, kind: GrantKind, value: str) -> UserGrants:
    location = caller.open_location()
    value = resolve_grant(kind, value, caller.cwd, location.repo, caller.environ)
    removed, grants = UserGrants(**{kind: (value,)}), load_grants(location.repo, caller.environ)
    if grants.without(kind, value) == grants:
        raise UsageError(f"{removed.descriptions[0]} is not allowed here", "see `sandboxrun allow --list`")
    _change(caller, location, "disallow", removed, lambda grants: grants.without(kind, value))
    return removed


def _change(
    caller: Caller, location: Location, event: str, subject: UserGrants, edit: Callable[[UserGrants], UserGrants]
) -> None:
    path = grants_file(location.repo, caller.environ)
    if is_within(os.path.realpath(path), location.repo):
        raise UsageError(f"{path} is in the repository, where a run could write it", "set XDG_CONFIG_HOME elsewhere")
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    with locked(os.path.dirname(path)):
        grants = edit(load_grants(location.repo, caller.environ))
        fields = {"event": event, "repo": location.repo, "user": login_name(), "grants": subject.descriptions}
        record_maintenance(caller, location.state, fields)
        stored.save(path, grants)
