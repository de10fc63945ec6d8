"""Trying a run's work out before it lands, as `exec` does."""

from sandboxrun.admission.locks import lockdown_findings
from sandboxrun.audit.trail import record_maintenance
from sandboxrun.caller import Caller
from sandboxrun.checks.command import CheckSandbox
from sandboxrun.errors import Denied
from sandboxrun.judge.changes import changes_without
from sandboxrun.judge.findings import SECRET_RULE, Finding, refused_paths
from sandboxrun.sandbox.programs import Program
from sandboxrun.store.kept import KeptRun, reload_env_file
from sandboxrun.store.runs import EXIT_CODES
from sandboxrun.workspace.repository import compile_rules
from sandboxrun.workspace.states import Patch


def exec_in(caller: Caller, kept: KeptRun, argv: tuple[str, ...]) -> int:
    """Run a command on a snapshot of a run, with no network or keys. Return its exit code, and keep nothing."""
    reload_env_file(caller, kept.start)
    location, waiting = kept.location, kept.waiting_changes()
    for finding in lockdown_findings(caller, location.state, "refuse"):
        raise Denied(finding.message)
    secrets = [finding for finding in waiting.findings if finding.rule == SECRET_RULE and finding.path]
    for finding in secrets:
        caller.notify(Finding(finding.rule, "warn", f"left out, since {finding.message}", finding.path))
    patch = Patch(changes_without(waiting.changes, refused_paths(secrets)), kept.run.files)
    undone = [Patch(part.waiting_changes().changes, part.run.files) for part in kept.undone_landings()]
    rules = compile_rules(kept.policy, location.repo, kept.start.agent_litter)
    sandbox = CheckSandbox(caller, location, rules, kept.start.choice)
    execution = sandbox.execute(argv, [*undone, patch], (0, 1, 2), cwd=caller.cwd_in(location.repo))
    if execution.failure:
        raise execution.failure
    code = execution.ending.exit_code or 0
    record_maintenance(
        caller,
        location.state,
        {"event": "exec", "run": kept.run.id, "repo": location.repo, "command": Program(argv, code)},
        is_binding=False,
    )
    return EXIT_CODES["stopped"] if execution.ending.cause == "limit" else code
