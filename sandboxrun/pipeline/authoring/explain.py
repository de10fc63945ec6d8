"""What a policy makes of a path, a host or a variable. The answers come from the code that enforces them."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Literal

from msgspec import Struct

from sandboxrun.errors import UsageError
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change, ChangeSet, Entry
from sandboxrun.judge.facts import Facts
from sandboxrun.judge.paths import Paths
from sandboxrun.judge.verdict import judge
from sandboxrun.pipeline.authoring.inquiry import facts_for, survey_for
from sandboxrun.pipeline.confinement.connections import allowlist
from sandboxrun.pipeline.place import find_repository
from sandboxrun.pipeline.request import Caller
from sandboxrun.policy import builtin, hosts
from sandboxrun.policy.layers import Policy
from sandboxrun.policy.patterns import Permitting, is_within
from sandboxrun.policy.rules import Rules
from sandboxrun.sandbox.environment import passes
from sandboxrun.workspace.secrets import hidden_entries

Kind = Literal["path", "host", "variable"]
Ruling = tuple[str, str, str | None, str]  # the last four fields of an Answer
_HOST = r"\w+://.*|[^/]+:\d+|[\d.]{7,}|localhost|[\w.-]+\.(com|org|net|io|dev|ai|co|edu|gov|test|example|internal)"
_FILES = ("README", "LICENSE", "LICENCE", "COPYING", "NOTICE", "AUTHORS", "CHANGELOG", "CODEOWNERS", "VERSION", "BUILD")
_LEFT = {
    "git": ("builtin.git", ".git is never promoted"),
    "litter": ("builtin.litter", "a cache, deleted when the run ends"),
    "listed": ("write.discard", "kept with the run, never promoted"),
    "ignored": ("write.ignored", "git ignores it; name it in write.allow to let it land"),
}


class Answer(Struct, frozen=True):
    subject: str
    kind: Kind
    answer: str
    rule: str
    source: str | None
    reason: str


def guess_kind(caller: Caller, subject: str) -> Kind:
    if os.path.lexists(os.path.join(caller.cwd, subject)) or subject in _FILES:
        return "path"
    if re.fullmatch(r"\$\w+|[A-Z][A-Z0-9_]+", subject):
        return "variable"
    return "host" if re.fullmatch(_HOST, subject) else "path"


def answers(caller: Caller, rules: Rules, questions: Sequence[tuple[Kind, str]]) -> Iterator[Answer]:
    survey = cache(lambda: survey_for(caller, rules))
    for kind, subject in questions:
        if kind == "host":
            ruling = _host(rules.policy, subject)
        elif kind == "variable":
            name = subject.removeprefix("$")
            value = caller.environ.get(name, "")
            is_passed = passes(rules.policy, name, value, lambda: {entry[1] for entry in hidden_entries(survey())})
            ruling = _variable(rules.policy, name, is_passed)
        elif (path := _in_repository(caller, subject)) is None:
            ruling = ("outside", "builtin.outside", None, "not in the repository, so no change to it can land")
        else:
            is_dir = subject.endswith("/") or os.path.isdir(f"{survey().repo}/{path}")
            with Tree(survey().repo) as tree:
                ruling = _path(rules, facts_for(caller, tree, survey(), rules, {path: is_dir}), path, is_dir)
        yield Answer(subject, kind, *ruling)


def _in_repository(caller: Caller, subject: str) -> str | None:
    """As the command would reach it: from where it starts, and through links."""
    repo, cwd = find_repository(caller), os.path.realpath(caller.cwd)
    path = os.path.realpath(os.path.join(cwd if is_within(cwd, repo) else repo, subject))
    if path == repo or builtin.is_too_deep(path):
        raise UsageError(f"'{subject[:80]}' is no path inside the repository", "name a file or a folder in it")
    return path[len(repo) + 1 :] if is_within(path, repo) else None


def _path(rules: Rules, facts: Facts, path: str, is_dir: bool) -> Ruling:
    after = Entry("dir" if is_dir else "file", 0o755)
    verdict = judge(rules, facts, ChangeSet((Change(path, facts.lookup(path), after),)))
    standing = Paths(rules, facts).standing(path, is_dir)
    if finding := min(verdict.findings, key=lambda finding: finding.action != "refuse", default=None):
        answer = "hidden" if standing.hidden else "refused" if finding.action == "refuse" else "held"
        is_partly = is_dir and finding.rule == "write.allow" and rules.may_be_parent(path)
        return answer, finding.rule, finding.source, finding.message + ", though some paths in it are" * is_partly
    if standing.discard:
        key, reason = _LEFT[standing.discard]
        listed = rules.discard.match(path, is_dir) if standing.discard == "listed" else None
        return "discarded", key, listed.source if listed else None, reason
    rule = rules.allow[-1].match(path, is_dir)
    reason = f"matches '{rule.pattern}'" if rule else "a folder on the way to an allowed path"
    return "allowed", "write.allow", (rule or rules.allow[-1]).source, reason


def _host(policy: Policy, subject: str) -> Ruling:
    authority = re.split("[/?#]", subject.split("://", 1)[-1])[0]
    try:
        to = hosts.parse_destination(authority, 80 if subject.startswith("http://") else 443)
    except ValueError as error:
        raise UsageError(str(error), "write host, host:port or a URL") from None
    for rule in policy.granted("network.forward"):
        if to.host in ("localhost", "127.0.0.1") and to.port == int(rule.pattern):
            return "allowed", rule.key, rule.source, "a forwarded port"
    allow, layers = allowlist(policy), policy.permitting("network.allow")
    for layer, listed in zip(layers, allow, strict=True):
        if not hosts.permits((listed,), to):
            reason = f"{to} is not in network.allow; only a run's model and credentials add to that"
            return "refused", "network.allow", layer.source("network.allow"), reason
    rule = next(r for r in layers[-1].rules("network.allow") if hosts.permits((hosts.parse_rules(r.pattern),), to))
    if hosts.is_internal(to.host) and not hosts.lists_exactly(allow, to):
        return "refused", rule.key, rule.source, "a private address needs its exact host:port"
    return "allowed", rule.key, rule.source, f"matches '{rule.pattern}'"


def _variable(policy: Policy, name: str, is_passed: bool) -> Ruling:
    for rule in policy.granted("credentials"):
        if name in (getattr(rule.pattern, "env", None), getattr(rule.pattern, "url_env", None)):
            return "replaced", rule.key, rule.source, "the command gets a placeholder and a local URL"
    if name in policy.base.settings.env.set:
        return "set", "env.set", policy.base.source(f"env.set.{name}"), "the policy gives its value"
    if name in ("HOME", "USER", "LOGNAME", "SHELL") and not is_passed:
        return "set", "builtin.env", None, "the sandbox has its own"
    for layer in policy.permitting("env.pass"):
        if not (match := Permitting(layer.rules("env.pass"), lambda _: False).match(name)):
            if is_passed:
                return "passed", "builtin.env", None, "on the built-in list"
            return "withheld", "env.pass", layer.source("env.pass"), "not in env.pass"
    assert match
    if is_passed:
        return "passed", "env.pass", match.source, f"matches '{match.pattern}'"
    return "withheld", "env.pass", match.source, "it may be a secret, which no wildcard passes; spell the name out"
