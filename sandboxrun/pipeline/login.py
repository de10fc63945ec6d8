"""Signing an agent in: its own command runs confined, with no repository, and one file of its home is kept."""

import tempfile

from sandboxrun.admission.admit import Admission, Request
from sandboxrun.agents.access import Access
from sandboxrun.agents.login import find_login, keep_sign_in, read_login
from sandboxrun.caller import Caller
from sandboxrun.fs.host import find_command
from sandboxrun.fs.tree import remove
from sandboxrun.pipeline.execute import execute
from sandboxrun.policy.grants import UserGrants, validate_grants
from sandboxrun.policy.load import EMPTY_POLICY, Source, parse_policy, with_grants
from sandboxrun.retries.steps import Attempt
from sandboxrun.store.runs import create_run
from sandboxrun.workspace.repository import compile_rules, open_repository


def sign_in(caller: Caller, name: str, argv: tuple[str, ...] = (), allow_hosts: tuple[str, ...] = ()) -> None:
    """Run the profile's sign-in command, or `argv`. An earlier login stays until a new one has been made."""
    agent, login, path = find_login(caller, name)
    argv = argv or login.command
    program = find_command(argv[0], caller.environ, caller.cwd)
    argv = (program, *argv[1:]) if "/" in argv[0] else argv  # the command starts in another folder
    with tempfile.TemporaryDirectory(prefix="sandboxrun-login-") as empty:
        caller.repo = empty
        location = caller.open_location()
        grants = validate_grants(UserGrants(host=allow_hosts), caller.cwd, location, caller.environ)
        sources = with_grants([Source("login", EMPTY_POLICY)], grants)
        admission = Admission(
            request=Request(caller=caller, argv=argv, grants=grants),
            location=location,
            sources=sources,
            rules=compile_rules(parse_policy(sources), location.repo),
            cwd=location.repo,
            program=program,
            agent=agent,
            access=Access(hosts=login.hosts + login.sign_in_hosts),
        )
        try:
            with create_run(location.folder) as run:
                repository = open_repository(caller, location.repo, admission.rules, run)
                execution = execute(admission, repository, run, Attempt(), None)
                content = read_login(run.home, login)
        finally:
            remove(location.folder)
    if execution.failure:
        raise execution.failure
    keep_sign_in(path, name, content, execution.ending.exit_code)
