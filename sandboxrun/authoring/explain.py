"""`sandboxrun explain`: how a policy treats a path, a host or a variable, and the policy as text for a prompt."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.authoring.inspection import repository_for
from sandboxrun.caller import Caller
from sandboxrun.errors import UsageError
from sandboxrun.fs.paths import is_within
from sandboxrun.fs.tree import Tree
from sandboxrun.judge import builtin
from sandboxrun.judge.changes import Change, ChangeSet, Entry
from sandboxrun.judge.paths import Facts, PathJudge
from sandboxrun.judge.rules import Rules
from sandboxrun.judge.verdict import judge
from sandboxrun.network.destinations import permit_for
from sandboxrun.network.keys import with_keys
from sandboxrun.network.plan import Gateway, plan_network
from sandboxrun.network.routes import RequestLine, rules_fault
from sandboxrun.policy import hosts
from sandboxrun.policy.hints import grant_command
from sandboxrun.policy.items import Check
from sandboxrun.policy.load import REPOSITORY_FILE
from sandboxrun.policy.patterns import matches_wildcards
from sandboxrun.policy.schema import Limits, Policy
from sandboxrun.sandbox.contents import passes_variable
from sandboxrun.workspace.survey import Survey

type SubjectKind = Literal["path", "host", "variable"]
type _Ruling = tuple[str, str, str | None, str]  # the last four fields of an Answer
_HOST = r"([A-Z]+ )?\w+://.*|[^/]+:\d+|[\d.]{7,}|localhost|[\w.-]+\.(com|org|net|io|dev|ai|co|edu|gov|test|example|internal)"
_FILES = ("README", "LICENSE", "LICENCE", "COPYING", "NOTICE", "AUTHORS", "CHANGELOG", "CODEOWNERS", "VERSION", "BUILD")
_DISCARD_REASONS = {
    "git": ("builtin.git", ".git is never promoted"),
    "litter": ("builtin.litter", "a cache, deleted when the run ends"),
    "hidden": ("write.hidden", "it may hold secrets, so a write to it is kept with the run and never promoted"),
    "installed": ("builtin.litter", "part of a virtualenv, kept with the run and never promoted"),
    "listed": ("write.discard", "kept with the run, never promoted"),
    "ignored": ("write.ignored", "git ignores it; name it in write.allow to let it land"),
}
_CHECK_PHRASES = {
    "forbid": "must not set",
    "expect": "must set",
    "schema": "must fit the JSON Schema",
    "require_text": "must hold text that matches",
    "added_lines": "may gain only lines that match",
    "removed_lines": "may lose only lines that match",
    "run": "this command must succeed:",
}


class Answer(Struct, frozen=True):
    subject: str
    kind: SubjectKind
    answer: str
    rule: str
    source: str | None
    reason: str


def guess_kind(caller: Caller, subject: str) -> SubjectKind:
    if os.path.lexists(os.path.join(caller.cwd, subject)) or subject in _FILES:
        return "path"
    if re.fullmatch(r"\$\w+|[A-Z][A-Z0-9_]+", subject):
        return "variable"
    return "host" if re.fullmatch(_HOST, subject) else "path"


def answers(caller: Caller, rules: Rules, questions: Sequence[tuple[SubjectKind, str]]) -> Iterator[Answer]:
    repository = cache(lambda: repository_for(caller, rules))
    for kind, subject in questions:
        if kind == "host":
            ruling = _explain_host(rules.policy, subject)
        elif kind == "variable":
            name = subject.removeprefix("$")
            value = caller.environ.get(name, "")
            is_passed = passes_variable(
                rules.policy, name, value, lambda: {entry.name for entry in repository().env_entries()}
            )
            ruling = _explain_variable(rules.policy, name, is_passed)
        elif (path := _in_repository(caller, subject)) is None:
            ruling = ("outside", "builtin.outside", None, "not in the repository, so no change to it can land")
        else:
            is_dir = subject.endswith("/") or os.path.isdir(f"{repository().path}/{path}")
            with Tree(repository().path) as tree:
                ruling = _explain_path(rules, repository().facts(tree, {path: is_dir}), path, is_dir)
        yield Answer(subject, kind, *ruling)


def command_to_allow(answer: Answer) -> str | None:
    """Return the command that lifts what the default policy withholds, if a grant can."""
    if REPOSITORY_FILE in (answer.source or ""):
        return None
    if answer.answer == "withheld":
        return grant_command("env", answer.subject.removeprefix("$"))
    if answer.answer == "hidden" and answer.rule != "hide":
        return grant_command("reveal", answer.subject)
    if (answer.kind, answer.answer) == ("host", "refused"):
        to = _destination_in(answer.subject.rpartition(" ")[2])[0]
        return grant_command("host", hosts.entry_for(to))
    return None


def prompt_lines(rules: Rules) -> Iterator[str]:
    policy = rules.policy
    yield "You work on a private copy of this repository. Your changes land together, and only if all of this holds:"
    for lead, allowlists in (
        ("Create, change or delete only (from the repository's top)", policy.write.allow),
        ("Beside your own model, reach only", policy.network.allow),
    ):
        lists = dict.fromkeys(_listed(each.values) for each in allowlists)
        yield f"- {lead}: {'; and of those only: '.join(lists)}."
    for lead, found in (
        ("Never change", policy.write.deny),
        ("Hidden from you; do not look for or create", policy.hide),
        ("A person must approve changes to", policy.write.review),
        ("Never run", policy.commands.deny),
    ):
        if found:
            yield f"- {lead}: {_listed(rule.value for rule in found)}."
    if rules.refuses_undone:
        yield "- Touching any other path counts even if you undo it. Put scratch files in $TMPDIR or /tmp."
    yield "- Secret files such as .env are absent. Do not create them, or write a secret into any file."
    yield "- CI workflows, git hooks and editor or agent settings wait for a person, unless they are named above."
    yield "- Do not stash, reset or otherwise undo work that was uncommitted when you began."
    yield from (f"- Start only these programs: {_listed(rule.value)}." for rule in policy.commands.allow)
    for quota in (rule.value for rule in policy.quotas if rule.value.creates):
        yield f"- New files that match `{quota.creates}` are limited: by default {quota.max} per {quota.per}."
    yield from (_check_line(rule.value) for rule in policy.checks)
    limits = {name: getattr(policy.limits, name) for name in Limits.declared_keys()}
    limits["deleted files"] = policy.write.max_deletes
    if given := [f"{name} {limit.text}" for name, limit in limits.items() if limit and limit.source]:
        yield f"- Limits: {', '.join(given)}."


def _in_repository(caller: Caller, subject: str) -> str | None:
    """Resolve a path as the command would, from its first folder and through links. Return None if it is outside."""
    repo = caller.find_repository()
    path = os.path.realpath(os.path.join(caller.cwd_in(repo), subject))
    if path == repo or builtin.is_too_deep(path):
        raise UsageError(f"'{subject[:80]}' is no path inside the repository", "name a file or a folder in it")
    return path[len(repo) + 1 :] if is_within(path, repo) else None


def _explain_path(rules: Rules, facts: Facts, path: str, is_dir: bool) -> _Ruling:
    after = Entry("dir" if is_dir else "file", 0o755)
    verdict = judge(rules, facts, ChangeSet((Change(path, facts.lookup(path), after),)))
    status = PathJudge(rules, facts).status(path, is_dir)
    if finding := min(verdict.findings, key=lambda finding: finding.action != "refuse", default=None):
        answer = "refused" if finding.action == "refuse" else "held"
        reason = finding.message
        if is_dir and finding.rule == "write.allow" and rules.may_be_parent(path):
            reason += ", though some paths in it are"
        return "hidden" if status.hidden else answer, finding.rule, finding.source, reason
    if status.discard:
        key, reason = _DISCARD_REASONS[status.discard]
        listed = rules.discard.match(path, is_dir) if status.discard == "listed" else None
        return "hidden" if status.hidden else "discarded", key, listed.source if listed else None, reason
    rule = rules.allow[-1].match(path, is_dir)
    reason = f"matches '{rule.value}'" if rule else "a folder on the way to an allowed path"
    return "allowed", "write.allow", (rule or rules.allow[-1]).source, reason


def _destination_in(address: str) -> tuple[hosts.Destination, str]:
    """Split a host or a URL into its destination and the rest."""
    authority, rest = re.findall(r"(?s)([^/?#]*)(.*)", address.split("://", 1)[-1])[0]
    try:
        return hosts.parse_destination(authority, 80 if address.startswith("http://") else 443), rest
    except ValueError as error:
        raise UsageError(str(error), "write host, host:port or a URL") from None


def _explain_host(policy: Policy, subject: str) -> _Ruling:
    """Explain a host or a URL, before which a method may stand."""
    method, _, address = subject.rpartition(" ")
    to, target = _destination_in(address)
    upstreams = [Gateway(0, rule.value.upstream, {}) for rule in policy.credentials]
    plan = with_keys(replace(plan_network(policy, {}), gateways=tuple(upstreams)), policy, {}, Survey("", 0))
    layers = list(zip(policy.network.allow, plan.allow, strict=True))
    if not (permit := permit_for(plan, to)):
        for allow in (allow for allow, rules in layers if not hosts.permits((rules,), to)):
            reason = f"{to} is not in network.allow; only a run's model adds to that"
            return "refused", "network.allow", allow.source, reason
        reason = "a private address needs its exact host:port"
        return "refused", "network.allow", policy.network.allow[-1].source, reason
    if permit.key == "network.forward":
        source = next(rule.source for rule in policy.network.forward if rule.value == to.port)
        return "allowed", permit.key, source, "a forwarded port"
    request = RequestLine(method.upper() or "GET", "/" + target.partition("#")[0].removeprefix("/"))
    for allow, rules in layers if permit.is_limited and (method or target) else ():
        if fault := rules_fault(rules, to, request):
            return "refused", "network.allow", allow.source, fault
    listed = [rule for rule in policy.network.allow[-1].rules if hosts.permits((hosts.parse_rules(rule.value),), to)]
    if permit.key == "credentials" or not listed:
        return "allowed", "credentials", policy.credentials[0].source, "the upstream of a credential"
    how = "opaque" if permit.is_opaque else "inspected" + ", for some requests only" * permit.is_limited
    return "allowed", permit.key, listed[0].source, f"matches '{listed[0].value}'; {how}"


def _explain_variable(policy: Policy, name: str, is_passed: bool) -> _Ruling:
    for credential in policy.credentials:
        if name in (credential.value.env, credential.value.url_env):
            reason = f"the command gets a placeholder{' and a local URL' * bool(credential.value.url_env)}"
            return "replaced", credential.key, credential.source, reason
    if name in policy.env.set:
        return "set", "env.set", policy.env.set[name].source, "the policy gives its value"
    if name in ("HOME", "USER", "LOGNAME", "SHELL") and not is_passed:
        return "set", "builtin.env", None, "the sandbox has its own"
    for allow in policy.env.pass_:
        if not (match := next((rule for rule in allow.rules if matches_wildcards(rule.value, name)), None)):
            if is_passed:
                return "passed", "builtin.env", None, "on the built-in list"
            return "withheld", "env.pass", allow.source, "not in env.pass"
    assert match
    if is_passed:
        return "passed", "env.pass", match.source, f"matches '{match.value}'"
    return "withheld", "env.pass", match.source, "it may be a secret, which no wildcard passes; spell the name out"


def _listed(items: Iterable[object]) -> str:
    return ", ".join(f"`{item}`" for item in items) or "nothing"


def _check_line(check: Check) -> str:
    subject = _listed(check.patterns) if check.patterns else "any change"
    if check.beside:
        subject = f"`{check.beside}`, which must exist beside {subject}"
    tests = []
    for key, phrase in _CHECK_PHRASES.items():
        if value := getattr(check, key):
            text = value if isinstance(value, str) else json.dumps(value, default=str)
            tests.append(f"{phrase} `{text}`")
    return f"- Check '{check.title}', on {subject}: {'; '.join(tests) or 'no more'}."
