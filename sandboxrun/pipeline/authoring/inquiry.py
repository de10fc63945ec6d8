"""A policy and a repository as a run would find them, with nothing run and no state kept."""

import os
import tempfile
from collections.abc import Iterator

from sandboxrun.errors import PolicyError
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.facts import Facts
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.paths import Paths
from sandboxrun.pipeline.admission.admit import compile_rules
from sandboxrun.pipeline.place import find_repository
from sandboxrun.pipeline.request import Caller
from sandboxrun.policy.layers import Policy
from sandboxrun.policy.lint import doubts
from sandboxrun.policy.load import Source, parse_policy, read_sources, with_profile
from sandboxrun.policy.rules import Rules
from sandboxrun.policy.starter import exact_pattern, starter
from sandboxrun.workspace.facts import gather_facts
from sandboxrun.workspace.git.host import open_checkouts
from sandboxrun.workspace.listing import Files
from sandboxrun.workspace.survey import Survey, take_survey


def sources_for(caller: Caller, policy: str | None, profile: str | None = None) -> tuple[Source, ...]:
    sources = read_sources(policy, caller.cwd, caller.environ, find_repository(caller))
    return sources if profile is None else with_profile(sources, profile)


def rules_for(caller: Caller, sources: tuple[Source, ...]) -> Rules:
    return compile_rules(parse_policy(sources), find_repository(caller), ())


def survey_for(caller: Caller, rules: Rules) -> Survey:
    with tempfile.TemporaryDirectory() as scratch:
        return take_survey(find_repository(caller), rules, Files(f"{scratch}/cache", f"{scratch}/own"), 0)


def facts_for(caller: Caller, tree: Tree, survey: Survey, rules: Rules, paths: dict[str, bool]) -> Facts:
    return gather_facts(tree, survey, rules, open_checkouts(survey.repo, survey.checkouts, caller.environ), paths)


def starter_for(caller: Caller, use: str) -> str:
    """Allows what is at the top now, but for dot files and whatever a run would hide, hold or leave behind."""
    rules = rules_for(caller, (Source("/dev/null/starter", b"version: 1"),))
    survey = survey_for(caller, rules)
    with os.scandir(survey.repo) as entries:
        top = {e.name: e.is_dir() for e in entries if not (e.name.startswith(".") or e.is_symlink())}
    top.pop("sandboxrun.yaml", None)
    with Tree(survey.repo) as tree:
        paths = Paths(rules, facts_for(caller, tree, survey, rules, top))
        standings = {name: paths.standing(name, is_dir) for name, is_dir in sorted(top.items())}
    free = [name for name, s in standings.items() if not (s.hidden or s.discard or s.held_at)]
    allow = [pattern for name in free if (pattern := exact_pattern(name + "/" * top[name]))]
    return starter(use, allow or ["**"], top)


def check_policy(caller: Caller, sources: tuple[Source, ...]) -> list[Finding]:
    """The warnings on a policy and on each of its profiles. What would stop a run is an error."""
    profiles = {name for layer in parse_policy(sources).layers for name in getattr(layer.settings, "profiles", ())}
    findings: list[Finding] = []
    for stack in (sources, *(with_profile(sources, name) for name in sorted(profiles))):
        rules = rules_for(caller, stack)
        _load_references(caller, rules.policy, stack)
        findings += _warnings(rules, find_repository(caller))
    return list(dict.fromkeys(findings))


def _warnings(rules: Rules, repo: str) -> Iterator[Finding]:
    for rule, message in doubts(rules, repo):
        yield Finding(rule.key, "warn", f"'{rule.pattern}' {message}", None, rule.source)


def _load_references(caller: Caller, policy: Policy, sources: tuple[Source, ...]) -> None:
    from sandboxrun.agents.profile import find_agent
    from sandboxrun.judge.checks.reading import Unreadable
    from sandboxrun.judge.checks.schemas import schema_faults

    find_agent(policy, ["true"], caller.environ)
    for layer in policy.layers:
        if profile := layer.settings.recovery.reduce_to:
            with_profile(sources, profile)
        for key in ("checks", "requires"):
            for n, check in enumerate(layer.get(key)):
                try:
                    if isinstance(check.schema, dict):
                        list(schema_faults(check.schema, {}))
                except Unreadable as error:
                    raise PolicyError(f"{layer.source(f'{key}[{n}].schema')}: {key}: {error}", "correct it") from None
