"""The report on a run whose command never started."""

import os
from contextlib import suppress

from sandboxrun.errors import SandboxrunError
from sandboxrun.fs.tree import remove
from sandboxrun.pipeline.admission.admit import compile_rules
from sandboxrun.pipeline.appraisal.secrets import redacted
from sandboxrun.pipeline.place import Place
from sandboxrun.pipeline.request import Caller, Request
from sandboxrun.pipeline.scene import open_scene
from sandboxrun.policy.layers import Policy
from sandboxrun.policy.load import literal_layer, parse_policy, read_sources
from sandboxrun.store.report import Report
from sandboxrun.store.runs import Run, new_id


def without_secrets(request: Request, place: Place | None, policy: Policy | None, report: Report) -> Report:
    """Its command line and labels are recorded, so it must know every secret that a run would have known."""
    if place:
        with suppress(SandboxrunError, OSError):
            return _by_survey(request.caller, place, policy or _nearest_policy(request, place), report)
    return redacted(request.caller, report)


def _nearest_policy(request: Request, place: Place) -> Policy:
    try:
        return parse_policy(read_sources(request.policy, request.caller.cwd, request.caller.environ, place.repo))
    except SandboxrunError:
        return parse_policy((literal_layer("built-in", "hide", ()),))


def _by_survey(caller: Caller, place: Place, policy: Policy, report: Report) -> Report:
    unlisted = Run(f"{place.folder}/surveys/{new_id()}")
    os.makedirs(unlisted.folder, 0o700)
    try:
        return redacted(open_scene(caller, unlisted, place.repo, compile_rules(policy, place.repo, ())), report)
    finally:
        remove(unlisted.folder)
