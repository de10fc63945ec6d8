"""The commands that write, validate and explain a policy, and `completion`."""

import json
import os
from argparse import REMAINDER
from typing import Annotated

from sandboxrun.admission.admit import Request
from sandboxrun.authoring.explain import SubjectKind, answers, command_to_allow, guess_kind, prompt_lines
from sandboxrun.authoring.generate import (
    initial_default_policy,
    initial_policy_for,
    learned_policy,
    refuse_to_replace,
    write_policy,
)
from sandboxrun.authoring.inspection import rules_for, sources_for
from sandboxrun.authoring.json_schema import policy_schema
from sandboxrun.authoring.lint import check_policy
from sandboxrun.cli.app import vocabulary
from sandboxrun.cli.arguments import Argument, Option
from sandboxrun.cli.caller import print_log, this_process
from sandboxrun.cli.commands.common import (
    AllowedHosts,
    Json,
    PolicyName,
    Profile,
    Repo,
    Words,
    conclude,
    out,
    print_result,
)
from sandboxrun.cli.completion import SHELLS, script
from sandboxrun.cli.text import Screen, count, escape, quote
from sandboxrun.errors import UsageError
from sandboxrun.policy.grants import UserGrants
from sandboxrun.policy.load import REPOSITORY_FILE, named_path
from sandboxrun.repo.state import config_folder
lazy from sandboxrun.pipeline.run import run

Force = Annotated[bool, Option("--force", "replace the file if it exists")]


def init(
    default: Annotated[bool, Option("--default", "write your own default policy instead")] = False,
    force: Force = False,
    repo: Repo = None,
    as_json: Json = False,
) -> None:
    """Write sandboxrun.yaml, a commented policy for this repository."""
    caller = this_process(repo)
    if default:
        path = f"{config_folder(caller.environ)}/policies/default.yaml"
        os.makedirs(os.path.dirname(path), exist_ok=True)
        text = initial_default_policy()
    else:
        path = f"{caller.find_repository()}/sandboxrun.yaml"
        text = initial_policy_for(caller)
    write_policy(path, text, force=force)
    option = "" if default else f"--policy {quote(os.path.relpath(path))} "
    print_result(as_json, {"policy": path}, f"Wrote {path}", f"  next: sandboxrun {option}-- COMMAND")


def check(
    policy: Annotated[str | None, Argument("POLICY", "default: the one that a run would use", nargs="?")] = None,
    strict: Annotated[bool, Option("--strict", "exit with 1 if there is a warning")] = False,
    repo: Repo = None,
    as_json: Json = False,
) -> int:
    """Validate a policy, and warn of rules that can have no effect."""
    caller = this_process(repo)
    own = f"{caller.find_repository()}/sandboxrun.yaml"  # what `init` writes
    names: list[str | None] = [None, own] if policy is None and os.path.isfile(own) else [policy]
    if policy and os.path.realpath(policy) == f"{caller.find_repository()}/{REPOSITORY_FILE}":
        names.insert(0, None)  # runs use it as a later layer, where it grants nothing
    stacks = [sources_for(caller, name) for name in names]
    checked = {named_path(sources): check_policy(caller, sources) for sources in stacks}
    warnings = [warning for found in checked.values() for warning in found]
    lines = []
    for path, found in checked.items():
        lines += [f"{w.source}: warning: {w.rule}: {w.message}" for w in found]
        lines.append(f"{path} is valid, with {count(len(found), 'warning')}" if found else f"{path} is valid")
    print_result(as_json, {"policies": list(checked), "warnings": warnings}, *lines)
    return int(strict and bool(warnings))


def explain(
    subjects: Annotated[Words, Argument("SUBJECT", "a path, a host or a variable", nargs="*", default=())],
    policy: PolicyName = None,
    profile: Profile = None,
    path: Annotated[Words, Option("--path PATH", "read it as a path", action="append")] = (),
    host: Annotated[Words, Option("--host HOST", "read it as a host", action="append")] = (),
    env: Annotated[Words, Option("--env NAME", "read it as a variable", action="append")] = (),
    for_prompt: Annotated[bool, Option("--for-prompt", "print the rules for an agent's prompt")] = False,
    repo: Repo = None,
    as_json: Json = False,
) -> None:
    """Say how a policy treats a path, host or variable, and why."""
    caller = this_process(repo)
    given: dict[SubjectKind, Words] = {"path": path, "host": host, "variable": env}
    questions = [(guess_kind(caller, subject), subject) for subject in subjects]
    questions += [(kind, subject) for kind, named in given.items() for subject in named]
    if for_prompt == bool(questions):
        raise UsageError("give either something to explain or --for-prompt", "as in `sandboxrun explain README.md`")
    rules = rules_for(caller, sources_for(caller, policy, profile))
    if for_prompt:
        lines = [escape(line) for line in prompt_lines(rules)]
        print_result(as_json, {"prompt": "\n".join(lines)}, *lines)
        return
    found, lines = list(answers(caller, rules, questions)), []
    for one in found:
        origin = ", ".join(filter(None, (one.rule, one.source)))
        lines.append(f"{one.kind} {one.subject}: {one.answer}: {one.reason} ({origin})")
        if policy is None and profile is None and (command := command_to_allow(one)):
            lines.append(f"  to allow it: {command}")
    print_result(as_json, found, *lines)


def learn(
    argv: Annotated[list[str], Argument("COMMAND", "with its arguments, after `--`", nargs=REMAINDER)],
    output: Annotated[str, Option("-o --output FILE", "where to write the policy", required=True)],
    allow_host: AllowedHosts = (),
    env_file: Annotated[str | None, Option("--env-file FILE", "adds to sandboxrun's own environment")] = None,
    force: Force = False,
    repo: Repo = None,
    verbose: Annotated[bool, Option("--verbose", "print what sandboxrun does and decides")] = False,
) -> int:
    """Write a policy for what a command does. Nothing lands."""
    if verbose:
        print_log()
    path = os.path.abspath(output)
    refuse_to_replace(path, force=force)
    request = Request(
        caller=this_process(repo),
        argv=tuple(argv[1:] if argv[:1] == ["--"] else argv),
        grants=UserGrants(host=tuple(allow_host)),
        env_file=env_file,
        review=True,
    )
    report = run(request)
    if report.outcome in ("error", "denied", "stopped") or (report.command.exit_code or 0) > 128:
        return conclude(report, as_json=False)
    text, remarks = learned_policy(request, report, path)
    write_policy(path, text, force=force)
    Screen(2).say(
        escape(f"sandboxrun: wrote {path} from run {report.run}; nothing landed"),
        *(f"  note: {remark}" for remark in remarks),
        escape(f"  next: read it, then sandboxrun --policy {quote(path)} -- COMMAND"),
    )
    return 0


def schema(as_json: Json = True) -> None:
    """Print the JSON Schema of policy files, for an editor."""
    out().say(json.dumps(policy_schema(), indent=2))


def completion(shell: Annotated[str, Argument("|".join(SHELLS), choices=[*SHELLS])]) -> None:
    """Print a completion script for your shell to load."""
    out().say(script(shell, *vocabulary()))
