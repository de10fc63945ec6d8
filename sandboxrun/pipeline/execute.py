"""The stage that produces the changes of a granted run, by running its command or by unpacking a bundle."""

import os
import socket
from contextlib import closing
from functools import partial

from msgspec.structs import replace

from sandboxrun.admission.admit import Grant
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


def execute(grant: Grant, repository: Repository, run: Run, attempt: Attempt, origin: Origin | None) -> Execution:
    """Return what the command did. Without `origin`, nothing can land or be looked at while it runs."""
    if grant.request.bundle is not None:
        from sandboxrun.store.transfer import import_bundle

        return import_bundle(repository, run, grant.request.bundle)
    attempt = attempt.permitted_in(repository)
    attempt.mark_stale(repository, run)
    with thread_group(), closing(LockdownWatch(grant.request.caller, run.state)) as lockdown:
        job = _job(grant, repository, attempt, lockdown)
        if origin:
            attend = partial(attending, repository, run, partial(_serve, grant, repository, run, origin))
            job = replace(job, attend=attend, publish=grant.published_ports)
        if attempt.number == 1 and attempt.earlier and os.path.isdir(attempt.earlier.commits):
            from sandboxrun.store.transfer_git import carry_commits

            job = replace(job, prepare_git=partial(carry_commits, repository, attempt.earlier, run))
        execution = launch(job, repository, run)
    change_set = without_agent_inserts(grant.agent, execution.change_set, repository.path, run.files)
    change_set, notes = collect_git_results(repository, run, change_set, recorded_commands(execution.programs))
    return replace(execution, change_set=change_set, notes=(*attempt.notes, *execution.notes, *notes))


def _serve(
    grant: Grant,
    repository: Repository,
    run: Run,
    origin: Origin,
    observers: Observers,
    inbox: Inbox,
    control: socket.socket,
) -> None:
    from sandboxrun.live.session import LiveSession
    from sandboxrun.pipeline.live import LiveStages

    stages = LiveStages(grant, repository, origin)
    with closing(LiveSession(repository, run, grant.agent, stages, observers, inbox)) as session:
        session.serve(control)


def _job(grant: Grant, repository: Repository, attempt: Attempt, lockdown: LockdownWatch) -> Job:
    request, environ, profile = grant.request, grant.request.caller.environ, grant.agent.profile
    network = plan_network(grant.policy, environ, grant.access.gateways, grant.access.hosts, grant.access.keys)
    network = replace(
        network,
        policy_file=grant.policy_file,
        current_hosts=grant.current_hosts,
        quiet=profile.quiet_hosts,
        guard=replace(network.guard, lockdown=lockdown.exemptions),
    )
    network = with_keys(network, grant.policy, environ, repository.survey, grant.location.state)
    turn_port = network.spare_port(grant.published_ports) if grant.lands_by_turn else None
    home = AgentHome(
        agent=grant.agent,
        endpoints=grant.access.endpoints,
        login=grant.access.login,
        policy=grant.policy,
        location=grant.location,
        cwd=grant.cwd,
        network=network,
        known_secrets=lambda: repository.known_secrets,
        feedback=attempt.feedback,
        turn_port=turn_port,
    )
    return Job(
        argv=request.argv,
        program=grant.program,
        cwd=grant.cwd,
        environ=environ,
        streams=request.streams,
        choice=request.choice,
        open_home=home.open,
        network=network,
        policy_file=network.policy_file,
        findings=attempt.findings,
        pardoned=attempt.pardoned,
        turn_port=turn_port,
        patches=[attempt.carried] if attempt.carried else (),
        unreported_names=profile.inserts,
    )
