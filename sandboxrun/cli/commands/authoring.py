"""The commands that write, validate and explain a policy, and `completion`."""

import json
import os
from typing import Annotated, Literal

from typer import Argument, Option

from sandboxrun.admission.admit import Request
from sandboxrun.authoring.explain import SubjectKind, answers, command_to_allow, guess_kind, prompt_lines
from sandboxrun.authoring.generate import (
    initial_policy,
    initial_policy_for,
    learned_policy,
    refuse_to_replace,
    write_policy,
)
from sandboxrun.authoring.inspection import rules_for, sources_for
from sandboxrun.authoring.json_schema import policy_schema
from sandboxrun.authoring.lint import check_policy
from sandboxrun.cli.app import vocabulary
from sandboxrun.cli.caller import print_log, this_process
from sandboxrun.cli.commands.common import Json, Repo, Words, conclude, out, print_result
from sandboxrun.cli.completion import script
from sandboxrun.cli.text import Screen, count, escape, quote
from sandboxrun.errors import UsageError
from sandboxrun.pipeline.run import run
from sandboxrun.policy.grants import UserGrants
from sandboxrun.policy.load import REPOSITORY_FILE, named_path
from sandboxrun.repo.state import config_folder

Force = Annotated[bool, Option("--force", help="Replace the file if it exists.")]


def init(
    default: Annotated[bool, Option("--default", help="Write your own default policy instead.")] = False,
    force: Force = False,
    repo: Repo = None,
    as_json: Json = False,
) -> None:
    """Write sandboxrun.yaml, a commented policy for this repository."""
    caller = this_process(repo)
    if default:
        path = f"{config_folder(caller.environ)}/policies/default.yaml"
        os.makedirs(os.path.dirname(path), exist_ok=True)
        text = initial_policy("Your default policy: it applies wherever --policy is left out.", ["**"])
    else:
        path = f"{caller.find_repository()}/sandboxrun.yaml"
        text = initial_policy_for(caller, "Use it with `sandboxrun --policy sandboxrun.yaml -- COMMAND`.")
    write_policy(path, text, force=force)
    option = "" if default else f"--policy {quote(os.path.relpath(path))} "
    print_result(as_json, {"policy": path}, f"Wrote {path}", f"  next: sandboxrun {option}-- COMMAND")


def check(
    policy: Annotated[str | None, Argument(metavar="[POLICY]", help="Default: the one that a run would use.")] = None,
    strict: Annotated[bool, Option("--strict", help="Exit with 1 if there is a warning.")] = False,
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
    subjects: Annotated[Words, Argument(metavar="PATH...", help="Paths, hosts or variables.")] = None,
    policy: Annotated[str | None, Option(metavar="FILE", help="Default: the one that a run would use.")] = None,
    profile: Annotated[str | None, Option(metavar="NAME", help="Narrow the policy by one of its profiles.")] = None,
    path: Annotated[Words, Option("--path", metavar="PATH", help="Read it as a path.")] = None,
    host: Annotated[Words, Option("--host", metavar="HOST", help="Read it as a host.")] = None,
    env: Annotated[Words, Option("--env", metavar="NAME", help="Read it as a variable.")] = None,
    for_prompt: Annotated[bool, Option("--for-prompt", help="Print the rules for an agent's prompt.")] = False,
    repo: Repo = None,
    as_json: Json = False,
) -> None:
    """Say how a policy treats a path, host or variable, and why."""
    caller = this_process(repo)
    given: dict[SubjectKind, Words] = {"path": path, "host": host, "variable": env}
    questions = [(guess_kind(caller, subject), subject) for subject in subjects or ()]
    questions += [(kind, subject) for kind, named in given.items() for subject in named or ()]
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
    argv: Annotated[list[str], Argument(metavar="COMMAND", help="With its arguments, after `--`.")],
    output: Annotated[str, Option("-o", "--output", metavar="FILE", help="Where to write the policy.")],
    allow_host: Annotated[Words, Option(metavar="HOST", help="Let the command reach this host.")] = None,
    env_file: Annotated[str | None, Option(metavar="FILE", help="Adds to sandboxrun's own environment.")] = None,
    force: Force = False,
    repo: Repo = None,
    verbose: Annotated[bool, Option("--verbose", help="Print what sandboxrun does and decides.")] = False,
) -> int:
    """Write a policy for what a command does. Nothing lands."""
    if verbose:
        print_log()
    path = os.path.abspath(output)
    refuse_to_replace(path, force=force)
    request = Request(
        caller=this_process(repo),
        argv=tuple(argv),
        grants=UserGrants(host=tuple(allow_host or ())),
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


def completion(shell: Annotated[Literal["bash", "zsh", "fish"], Argument(metavar="bash|zsh|fish")]) -> None:
    """Print a completion script for your shell to load."""
    out().say(script(shell, *vocabulary()))
