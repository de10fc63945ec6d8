"""A policy and a repository as a run would find them, without running anything or making a state folder."""

import os
import tempfile
from collections.abc import Sequence

from sandboxrun.caller import Caller
from sandboxrun.judge.rules import Rules
from sandboxrun.policy.load import Source, parse_policy, read_sources, with_profile
from sandboxrun.repo.state import Location, temporary_run
from sandboxrun.workspace.repository import Repository, compile_rules, open_repository


def sources_for(caller: Caller, policy: str | None, profile: str | None = None) -> tuple[Source, ...]:
    sources = read_sources(policy, caller.cwd, caller.environ, caller.find_repository())
    return sources if profile is None else with_profile(sources, profile)


def rules_for(caller: Caller, sources: Sequence[Source]) -> Rules:
    return compile_rules(parse_policy(sources), caller.find_repository())


def repository_for(caller: Caller, rules: Rules) -> Repository:
    """Survey the repository, with the help of its runs' cache if it has had any runs."""
    with tempfile.TemporaryDirectory() as scratch:
        location = Location(caller.find_repository(), caller.state)
        if not os.access(location.folder, os.W_OK):
            location = Location(location.repo, scratch)
        with temporary_run(location) as run:
            return open_repository(caller, location.repo, rules, run)
