"""A policy and a repository as a run would find them, without running anything or keeping any state."""

import tempfile
from collections.abc import Sequence

from sandboxrun.caller import Caller
from sandboxrun.judge.rules import Rules
from sandboxrun.policy.load import Source, parse_policy, read_sources, with_profile
from sandboxrun.workspace.repository import Repository, compile_rules
from sandboxrun.workspace.survey import take_survey


def sources_for(caller: Caller, policy: str | None, profile: str | None = None) -> tuple[Source, ...]:
    sources = read_sources(policy, caller.cwd, caller.environ, caller.find_repository())
    return sources if profile is None else with_profile(sources, profile)


def rules_for(caller: Caller, sources: Sequence[Source]) -> Rules:
    return compile_rules(parse_policy(sources), caller.find_repository())


def repository_for(caller: Caller, rules: Rules) -> Repository:
    with tempfile.TemporaryDirectory() as scratch:
        survey = take_survey(caller.find_repository(), rules, caller.environ, f"{scratch}/cache", f"{scratch}/own", 0)
        return Repository(caller, rules, survey)
