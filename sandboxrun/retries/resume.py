"""Going on from the work of a kept run, as `--from` does."""

import os
import shlex

from msgspec.structs import replace

from sandboxrun.admission.admit import Admission, Request
from sandboxrun.agents.turns import resume_command
from sandboxrun.errors import UsageError
from sandboxrun.judge.findings import SECRET_RULE, correctable_paths, is_security_finding
from sandboxrun.policy.grants import subject_of
from sandboxrun.policy.hints import GRANT_OPTIONS, GrantKind
from sandboxrun.repo.state import Location
from sandboxrun.retries.steps import Attempt
from sandboxrun.secrets.variables import is_secret_variable
from sandboxrun.store.kept import KeptRun
from sandboxrun.store.runs import Report
from sandboxrun.workspace.states import Patch


def going_on_from(request: Request, location: Location, kept: KeptRun) -> tuple[Request, Attempt]:
    """Return the request and the first attempt of a run that starts on the work of another."""
    earlier, waiting = kept.run, kept.waiting_changes()
    if kept.start.repo != location.repo:
        raise UsageError(f"run {earlier.id} belongs to {kept.start.repo}", "start from there")
    if kept.undone_landings():
        hint = f"put them back first, with `sandboxrun apply {earlier.id}`"
        raise UsageError(f"run {earlier.id} builds on landings that have been undone", hint)
    rules = {finding.rule for finding in (*waiting.findings, *kept.report.findings)}
    if SECRET_RULE in rules or os.path.exists(earlier.commit_secrets):
        hint = f"take the rest with `sandboxrun apply {earlier.id} --only-allowed`"
        raise UsageError(f"run {earlier.id} holds a secret, which the new command would see", hint)
    # What only watching the command could find would otherwise be forgotten.
    lasting = [finding for finding in waiting.findings if finding.rule.startswith("builtin.")]
    if kept.landings():  # their deletions counted towards this limit
        lasting += [finding for finding in kept.report.findings if finding.rule == "write.max_deletes"]
    attempt = Attempt(
        notes=(f"went on from run {earlier.id}",),
        carried=Patch(waiting.changes, earlier.files),
        earlier=earlier,
        pardoned=correctable_paths(kept.report.findings),
        unknown_bases=waiting.changed_first,
        findings=(*filter(is_security_finding, kept.report.findings), *lasting),
    )
    hidden = tuple(rule.value for rule in kept.policy.hide)
    return replace(request, hidden_before=hidden), attempt


def resume_notes(admission: Admission, report: Report) -> tuple[str, ...]:
    """Give the command that goes on with both the files and the conversation, if that can lead to a landing."""
    request, argv = admission.request, resume_command(admission.agent, admission.request.argv)
    if not (argv and (report.changes or report.commits)) or any(map(is_security_finding, report.findings)):
        return ()
    options = [f"{GRANT_OPTIONS[kind]}={_without_secret(kind, value)}" for kind, value in request.grants]
    for name in ("policy", "profile", "parent", "user", "task", "env_file"):
        options += [f"--{name.replace('_', '-')}={value}"] if (value := getattr(request, name)) else []
    # Under Landlock each run has another working folder, by which some agents look their conversations up.
    is_remembered = admission.policy.home.value == "keep" and (
        report.isolation == "bwrap" or bool(admission.agent.profile.sessions)
    )
    command = shlex.join(
        ["sandboxrun", "--from", str(report.run), *options, "--", *(argv if is_remembered else request.argv[:1])]
    )
    return (f"to go on with these files{' and this conversation' * is_remembered}: {command}",)


def _without_secret(kind: GrantKind, value: str) -> str:
    return subject if is_secret_variable(subject := subject_of(kind, value)) else value
