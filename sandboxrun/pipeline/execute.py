"""The stage that produces the changes of an admitted run, by running its command or by unpacking a bundle."""

import os
import socket
from contextlib import closing
from functools import partial

from msgspec.structs import replace

from sandboxrun.admission.admit import Admission
from sandboxrun.admission.locks import LockdownWatch
from sandboxrun.agents.home import AgentHome
from sandboxrun.agents.profile import without_agent_inserts
from sandboxrun.git.results import collect_git_results
from sandboxrun.live.attendant import Inbox, attending
from sandboxrun.network.keys import with_keys
from sandboxrun.network.plan import plan_network
from sandboxrun.pipeline.reporting import Origin
from sandboxrun.retries.steps import Attempt
from sandboxrun.sandbox.job import Execution, Job
from sandboxrun.sandbox.launcher import launch
from sandboxrun.sandbox.observers import Observers
from sandboxrun.sandbox.programs import recorded_commands
from sandboxrun.store.runs import Run
from sandboxrun.threads import thread_group
from sandboxrun.workspace.repository import Repository
lazy from sandboxrun.live.session import LiveSession
lazy from sandboxrun.pipeline.live import LiveStages
lazy from sandboxrun.store.transfer import import_bundle
lazy from sandboxrun.store.transfer_git import carry_commits


def execute(
    admission: Admission, repository: Repository, run: Run, attempt: Attempt, origin: Origin | None
) -> Execution:
    """Return what the command did. Without `origin`, nothing can land or be looked at while it runs."""
    if admission.request.bundle is not None:
        return import_bundle(repository, run, admission.request.bundle)
    attempt = attempt.permitted_in(repository)
    attempt.mark_stale(repository, run)
    with thread_group(), closing(LockdownWatch(admission.request.caller, run.state)) as lockdown:
        job = _job(admission, repository, attempt, lockdown)
        if origin:
            attend = partial(attending, repository, run, partial(_serve, admission, repository, run, origin))
            job = replace(job, attend=attend, publish=admission.published_ports)
        if attempt.number == 1 and attempt.earlier and os.path.isdir(attempt.earlier.commits):
            job = replace(job, prepare_git=partial(carry_commits, repository, attempt.earlier, run))
        execution = launch(job, repository, run)
    change_set = without_agent_inserts(admission.agent, execution.change_set, repository.path, run.files)
    change_set, notes = collect_git_results(repository, run, change_set, recorded_commands(execution.programs))
    return replace(execution, change_set=change_set, notes=(*attempt.notes, *execution.notes, *notes))


def _serve(
    admission: Admission,
    repository: Repository,
    run: Run,
    origin: Origin,
    observers: Observers,
    inbox: Inbox,
    control: socket.socket,
) -> None:
    stages = LiveStages(admission, repository, origin)
    with closing(LiveSession(repository, run, admission.agent, stages, observers, inbox)) as session:
        session.serve(control)


def _job(admission: Admission, repository: Repository, attempt: Attempt, lockdown: LockdownWatch) -> Job:
    request, environ, profile = admission.request, admission.request.caller.environ, admission.agent.profile
    network = plan_network(
        admission.policy, environ, admission.access.gateways, admission.access.hosts, admission.access.keys
    )
    network = replace(
        network,
        policy_file=admission.policy_file,
        current_hosts=admission.current_hosts,
        quiet=profile.quiet_hosts,
        guard=replace(network.guard, lockdown=lockdown.exemptions),
    )
    network = with_keys(network, admission.policy, environ, repository.survey, admission.location.state)
    turn_port = network.spare_port(admission.published_ports) if admission.lands_by_turn else None
    home = AgentHome(
        agent=admission.agent,
        endpoints=admission.access.endpoints,
        login=admission.access.login,
        policy=admission.policy,
        location=admission.location,
        cwd=admission.cwd,
        network=network,
        known_secrets=lambda: repository.known_secrets,
        feedback=attempt.feedback,
        turn_port=turn_port,
    )
    return Job(
        argv=request.argv,
        program=admission.program,
        cwd=admission.cwd,
        environ=environ,
        streams=request.streams,
        choice=request.choice,
        open_home=home.open,
        network=network,
        findings=attempt.findings,
        pardoned=attempt.pardoned,
        turn_port=turn_port,
        patches=[attempt.carried] if attempt.carried else (),
        unreported_names=profile.inserts,
    )
