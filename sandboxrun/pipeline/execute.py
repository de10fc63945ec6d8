"""Getting the changes of a granted run: from its command, or from a bundle."""

from contextlib import closing

from msgspec.structs import replace

from sandboxrun.admission.admit import Grant
from sandboxrun.admission.locks import LockdownWatch
from sandboxrun.agents.home import AgentHome
from sandboxrun.agents.profile import without_agent_inserts
from sandboxrun.evaluation.evaluate import Proposal, judge_paths
from sandboxrun.git.results import collect_git_results
from sandboxrun.judge.changes import ChangeSet, changes_without
from sandboxrun.judge.findings import refused_paths
from sandboxrun.network.plan import plan_network
from sandboxrun.retries.steps import Attempt
from sandboxrun.sandbox.job import Execution, Job
from sandboxrun.sandbox.launcher import launch
from sandboxrun.sandbox.programs import MAX_RECORDED
from sandboxrun.store.runs import Run
from sandboxrun.threads import thread_group
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.states import Patch


def execute(grant: Grant, repository: Repository, run: Run, attempt: Attempt) -> Execution:
    if grant.request.bundle is not None:
        from sandboxrun.store.transfer import import_bundle

        return import_bundle(repository, run, grant.request.bundle)
    if carried := attempt.carried:  # the policy may be narrower than it was for the attempt before
        findings = judge_paths(repository, Proposal(ChangeSet(tuple(carried.changes)), carried.files)).findings
        attempt = replace(
            attempt, carried=Patch(changes_without(carried.changes, refused_paths(findings)), carried.files)
        )
    with thread_group(), closing(LockdownWatch(grant.request.caller, run.state)) as lockdown:
        execution = launch(_job(grant, attempt, lockdown), repository, run)
    change_set = without_agent_inserts(
        grant.agent, attempt.marking_stale(execution.change_set), repository.path, run.files
    )
    commands = [program.argv for program in execution.programs] if len(execution.programs) < MAX_RECORDED else None
    holds, notes = collect_git_results(repository, run, change_set.changes, commands)
    change_set = replace(change_set, findings=(*change_set.findings, *holds))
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
        patches=[attempt.carried] if attempt.carried else (),
        interrupts=request.interrupts,
        unsure_names=profile.inserts,
    )
