"""The stage that produces the changes of a granted run, by running its command or by unpacking a bundle."""

from contextlib import closing

from msgspec.structs import replace

from sandboxrun.admission.admit import Grant
from sandboxrun.admission.locks import LockdownWatch
from sandboxrun.agents.home import AgentHome
from sandboxrun.agents.profile import without_agent_inserts
from sandboxrun.git.results import collect_git_results
from sandboxrun.network.plan import plan_network
from sandboxrun.retries.steps import Attempt
from sandboxrun.sandbox.job import Execution, Job
from sandboxrun.sandbox.launcher import launch
from sandboxrun.sandbox.programs import MAX_RECORDED
from sandboxrun.store.runs import Run
from sandboxrun.threads import thread_group
from sandboxrun.workspace.repository import Repository


def execute(grant: Grant, repository: Repository, run: Run, attempt: Attempt) -> Execution:
    if grant.request.bundle is not None:
        from sandboxrun.store.transfer import import_bundle

        return import_bundle(repository, run, grant.request.bundle)
    attempt = attempt.permitted_in(repository)
    with thread_group(), closing(LockdownWatch(grant.request.caller, run.state)) as lockdown:
        execution = launch(_job(grant, attempt, lockdown), repository, run)
    change_set = attempt.marking_stale(execution.change_set, run)
    change_set = without_agent_inserts(grant.agent, change_set, repository.path, run.files)
    commands = [program.argv for program in execution.programs] if len(execution.programs) < MAX_RECORDED else None
    change_set, notes = collect_git_results(repository, run, change_set, commands)
    return replace(execution, change_set=change_set, notes=(*attempt.notes, *execution.notes, *notes))


def _job(grant: Grant, attempt: Attempt, lockdown: LockdownWatch) -> Job:
    request, environ, profile = grant.request, grant.request.caller.environ, grant.agent.profile
    network = plan_network(grant.policy, environ, grant.access.gateways, request.allow_hosts, grant.access.hosts)
    network = replace(
        network,
        policy_file=grant.policy.layers[0].name if request.policy or grant.parents else None,
        quiet=profile.quiet_hosts,
        guard=replace(network.guard, lockdown=lockdown.exemptions),
    )
    home = AgentHome(
        agent=grant.agent,
        login=grant.access.login,
        policy=grant.policy,
        location=grant.location,
        cwd=grant.cwd,
        allow_hosts=request.allow_hosts,
        network_variables=network.variables,
        feedback=attempt.feedback,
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
        publish=tuple(dict.fromkeys((*(rule.value for rule in grant.policy.network.publish), *request.publish))),
        patches=[attempt.carried] if attempt.carried else (),
        unreported_names=profile.inserts,
    )
