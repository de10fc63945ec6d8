"""The `doctor` command, which says what works on this machine."""

from collections.abc import Iterator
from typing import Annotated

from sandboxrun.cli.arguments import Option
from sandboxrun.cli.caller import this_process
from sandboxrun.cli.commands.common import Json, out, print_json
from sandboxrun.cli.text import Screen, escape
from sandboxrun.doctor import BackendStatus, Checkup, FoundAgent, examine
from sandboxrun.errors import HostError


def doctor(
    self_test: Annotated[bool, Option("--self-test", "also test each guarantee on a scratch repository")] = False,
    as_json: Json = False,
) -> int:
    """Say what works on this machine, and the narrowest fix for what does not."""
    checkup = examine(this_process(), self_test=self_test)
    if as_json:
        print_json(checkup)
    else:
        out().say(*_lines(out(), checkup))
    return 0 if checkup.ok else HostError.exit_code


def _lines(screen: Screen, checkup: Checkup) -> Iterator[str]:
    yield escape(f"{checkup.system}; state in {checkup.state}")
    for backend in checkup.backends:
        yield from _backend_lines(screen, backend)
    if checkup.apparmor_profile:
        yield "\nTo free bubblewrap alone, save this as /etc/apparmor.d/bwrap and load it with `apparmor_parser -r`:"
        yield checkup.apparmor_profile
    yield "\nAgents"
    yield from (escape(f"  {agent.name}: {_found(agent)}") for agent in checkup.agents)
    for problem in checkup.problems:
        yield f"\n{screen.paint('problem', 'yellow')}: {escape(problem.message)}\n  fix: {escape(problem.hint)}"
    best = next((backend for backend in checkup.backends if backend.works), None)
    if best is None:
        yield "\nNo back end works here, so no command will be run."
    elif checkup.ok:
        yield f"\nRuns use {best.isolation} with the {best.workspace} workspace."
    else:
        yield "\nThe self-test failed. Do not rely on that back end here, and please report it."


def _backend_lines(screen: Screen, backend: BackendStatus) -> Iterator[str]:
    state = screen.paint("works", "green") if backend.works else screen.paint("does not work", "red")
    yield f"\n{backend.isolation}, {backend.workspace} workspace: {state}"
    if backend.problem:
        yield f"  cause: {escape(backend.problem.message)}"
        yield f"  fix: {escape(backend.problem.hint)}"
    yield f"  {'protects' if backend.works else 'would protect'}: {backend.protects}"
    yield f"  no protection against: {backend.does_not_protect}"
    yield f"  note: {backend.note}"
    yield from (f"  not checked: {escape(gap)}" for gap in backend.not_checked)
    for name, passed in backend.self_test.items():
        yield f"  {screen.paint('passed', 'green') if passed else screen.paint('FAILED', 'red')}: {name}"


def _found(agent: FoundAgent) -> str:
    access = [*(f"{key} is set" for key in agent.keys), *(["signed in"] if agent.login else [])]
    if agent.installed and not access:
        access = [f"no key or login (`sandboxrun login {agent.name}` signs in, or names the keys)"]
    return "; ".join(["installed" if agent.installed else "not on PATH", *access])
