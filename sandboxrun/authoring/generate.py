"""Writing policies: the commented one of `init`, and the one that `learn` derives from a run."""

import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import yaml
from msgspec.structs import replace

from sandboxrun.admission.admit import Request
from sandboxrun.authoring.inspection import repository_for, rules_for
from sandboxrun.caller import Caller
from sandboxrun.errors import PolicyError
from sandboxrun.evaluation.evaluate import Proposal, judge_paths
from sandboxrun.fs.paths import ancestors, parent_of
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.builtin import LITTER
from sandboxrun.judge.changes import ChangeSet, Touch
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.paths import PathJudge
from sandboxrun.network.plan import allowlist
from sandboxrun.policy import hosts
from sandboxrun.policy.grants import subject_of
from sandboxrun.policy.hosts import HostEntry
from sandboxrun.policy.load import EMPTY_POLICY, MAX_FILE_BYTES, Source, grants_in, parse_policy, with_grants
from sandboxrun.policy.patterns import check_pattern
from sandboxrun.policy.schema import Policy
from sandboxrun.policy.text import encoding_of
from sandboxrun.store.runs import Report, find_run

# A file at the top, the registry that it implies, and the usual way to test such a project.
_ECOSYSTEMS = (
    ("pyproject.toml", "@pypi", "python3, -m, pytest, -q"),
    ("requirements.txt", "@pypi", "python3, -m, pytest, -q"),
    ("package.json", "@npm", "npm, test"),
    ("go.mod", "@go", "go, test, ./..."),
    ("Cargo.toml", "@crates", "cargo, test"),
)
_TEMPLATE = """\
# {use}
# `sandboxrun check` validates a policy, and `sandboxrun explain` says what it makes of a path.
version: 1

write:
  # Changes land only if every touched path is listed. `src/` is a tree; `*` stays within one name.
  allow:{allow}
  # Never written, even where allowed. Read as in .gitignore.
  deny: []
  # Allowed, but the run waits for `sandboxrun apply`. CI workflows and git hooks wait anyway.
  review: []
  # A write to a secret's name, as by `cp .env.example .env`, is kept with the run while the rest lands.
  hidden: discard

# Absent inside, beside .env files, private keys and the other built-in secrets.
hide: []
{proposed}
# An agent's private home, with its login, lasts between runs.
home: keep

# Only the agent's own model can be reached. To let the command install packages:
# network:
#   allow: [{hosts}]

# To land changes only when the tests pass:
# checks:
#   - name: tests
#     run: [{test}]

# limits:
#   timeout: 30m
"""
_AS_BY_DEFAULT = """
# Commits, branches and tags arrive as if git had run outside.
git: follow
# An agent that is open on a terminal lands after each turn.
land: auto
"""
_IGNORE_FILES = (".cursorignore", ".geminiignore", ".aiexclude")
_PROPOSAL = "# Other agents are told to ignore these. List under `hide` those that hold secrets:\n"
_HEADER = "# Learned from one run. Read it, and widen it where names vary from run to run.\n"


def _initial_policy(use: str, allow: Iterable[str], names: Collection[str] = (), to_hide: Sequence[str] = ()) -> str:
    """Return the text of a first policy. `names` are the files at the repository's top, which suggest its tools."""
    found = [row for row in _ECOSYSTEMS if row[0] in names]
    return _TEMPLATE.format(
        use=use,
        allow="".join(f"\n    - {json.dumps(pattern, ensure_ascii=False)}" for pattern in allow),
        hosts=", ".join(dict.fromkeys(f"'{preset}'" for _, preset, _ in found)) or "'@pypi', '@npm'",
        proposed=_PROPOSAL * bool(to_hide) + "".join(f"#   - {json.dumps(line)}\n" for line in to_hide),
        test=found[0][2] if found else "make, test",
    )


def initial_default_policy() -> str:
    """Return a policy that does what the shipped default does, whose place it takes."""
    return _initial_policy("Your default policy: it applies wherever --policy is left out.", ["**"]) + _AS_BY_DEFAULT


def initial_policy_for(caller: Caller) -> str:
    """Return a policy that allows what is at the top now, except dot files and what a run hides, holds or discards."""
    repository = repository_for(caller, rules_for(caller, [Source("/dev/null/starter", EMPTY_POLICY)]))
    with os.scandir(repository.path) as entries:
        top = {e.name: e.is_dir() for e in entries if not (e.name.startswith(".") or e.is_symlink())}
    top.pop("sandboxrun.yaml", None)
    with Tree(repository.path) as tree:
        paths = PathJudge(repository.rules, repository.facts(tree, top))
        statuses = {name: paths.status(name, is_dir) for name, is_dir in sorted(top.items())}
    free = [name for name, status in statuses.items() if not (status.hidden or status.discard or status.held_at)]
    allow = [pattern for name in free if (pattern := _exact_pattern(name + "/" * top[name]))]
    use = "Use it with `sandboxrun --policy sandboxrun.yaml -- COMMAND`."
    return _initial_policy(use, allow or ["**"], top, _proposed_to_hide(repository.path))


def refuse_to_replace(path: str, *, force: bool) -> None:
    if os.path.lexists(path) and (not force or not (os.path.isfile(path) or os.path.islink(path))):
        raise PolicyError(f"{path} already exists", "name another file, or replace a plain one with --force")
    if not os.access(os.path.dirname(path), os.W_OK | os.X_OK):
        raise PolicyError(f"cannot write in {os.path.dirname(path)}", "name a folder that exists and is yours")


def write_policy(path: str, text: str, *, force: bool) -> None:
    """Write the file, but never through a link, which a cloned repository could have put there."""
    refuse_to_replace(path, force=force)
    if force and os.path.lexists(path):
        os.unlink(path)
    with open(path, "x", encoding="utf-8") as file:
        file.write(text)


def learned_policy(request: Request, report: Report, output: str) -> tuple[str, list[str]]:
    """Return the text of a policy that permits what the run did, and the remarks that end it as comments."""
    location = request.caller.open_location()
    kept = find_run(location.state, location.folder, report.run or "")
    sources = kept.load_start().sources
    grants = grants_in(sources)  # a variable's value may be a secret, so the new policy passes the variable instead
    policy = parse_policy(with_grants(sources, replace(grants, env=tuple(subject_of("env", e) for e in grants.env))))
    change_set = kept.load_changes()
    if not change_set.changes:  # a run that changed nothing stores no touches
        change_set = ChangeSet(touches=tuple(Touch(path, False) for path in report.touched))

    document = _inherited(policy)
    write = document["write"]
    write["allow"] = sorted({pattern for path in _changed_patterns(report) if (pattern := _exact_pattern(path))})
    if any(finding.rule == "write.max_deletes" for finding in report.findings):
        write["max_deletes"] = sum(change.op == "delete" and change.kind != "dir" for change in report.changes)
    document.get("network", {}).pop("allow", None)
    if reached := sorted(set(_reached_hosts(policy, report)), key=str):
        document.setdefault("network", {})["allow"] = _as_written(tuple(reached))

    rules = rules_for(request.caller, [Source(output, _dump(document).encode())])
    findings = judge_paths(repository_for(request.caller, rules), Proposal(change_set, "")).findings
    changed = {change.path for change in change_set.changes}
    scratch = [finding for finding in findings if finding.rule == "write.allow" and finding.path not in changed]
    remarks = list(_remarks(report, [finding for finding in findings if finding not in scratch]))
    if scratch:  # their names are often random, and allowing them would let them land
        write["undone"] = "warn"
        remarks.append(f"undone is warn, since the command used temporary paths such as {scratch[0].path!r}")
    remarks = request.caller.redact(remarks)
    return _HEADER + _dump(document) + "".join(f"# {remark}\n" for remark in remarks), remarks


def _proposed_to_hide(repo: str) -> list[str]:
    """Return the usable lines of other tools' ignore files. People also list packages there, so none is applied."""
    patterns = []
    with Tree(repo) as tree:
        for data in filter(None, (tree.read(name, MAX_FILE_BYTES) for name in _IGNORE_FILES)):
            for line in map(str.strip, data.decode(encoding_of(data), "replace").splitlines()):
                with suppress(ValueError):  # a negation, or an empty line
                    check_pattern(line)
                    patterns += [] if line.startswith("#") or line.strip("*/") in LITTER else [line]
    return list(dict.fromkeys(patterns))


def _exact_pattern(path: str) -> str | None:
    """Return the allow pattern that matches only this path, if there is one. A folder's path ends in a slash."""
    pattern = "/" + path if path.startswith(("!", "~", " ")) else path
    try:
        check_pattern(pattern)
    except ValueError:
        return None
    return None if "*" in pattern else pattern


def _inherited(policy: Policy) -> dict[str, Any]:
    """Return the first layer of a policy as a document, with the restrictions and checks of its later layers."""
    document: dict[str, Any] = {"version": 1, "write": {}} | _as_written(policy.layers[0].values)
    document.pop("extends", None)
    for section, name, rules in (
        (document, "hide", policy.hide),
        (document["write"], "deny", policy.write.deny),
        (document["write"], "review", policy.write.review),
        (document, "checks", policy.checks),
    ):
        if rules:
            section[name] = [_as_written(rule.value) for rule in rules]
    return document


def _as_written(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        fields = ((field, getattr(value, field.name)) for field in msgspec.structs.fields(value))
        return {field.encode_name: _as_written(item) for field, item in fields if item not in (field.default, {})}
    if isinstance(value, dict):
        return {key: _as_written(item) for key, item in value.items()}
    return [_as_written(item) for item in value] if isinstance(value, tuple) else value


def _dump(document: dict[str, Any]) -> str:
    text = yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=MAX_FILE_BYTES)
    if len(text.encode()) > MAX_FILE_BYTES * 0.9:
        raise PolicyError("the run changed too many paths to list", "start from `sandboxrun init` instead")
    return text


def _changed_patterns(report: Report) -> Iterator[str]:
    """Yield each changed path. A folder that was added or deleted as a whole stands for its content."""
    refused = {finding.path for finding in report.findings if finding.action == "refuse"}
    above_held = {f for finding in report.findings if finding.action == "hold" for f in ancestors(finding.path or "")}
    children = defaultdict(list)
    for change in report.changes:
        children[parent_of(change.path)].append(change)
    trees: set[str] = set()
    for change in report.changes:
        path, inside = change.path, children[change.path]
        if path in refused or not trees.isdisjoint(ancestors(path)):
            continue
        only_leads_on = len(inside) == 1 and inside[0].kind == "dir"
        if change.kind != "dir":
            yield path
        elif change.op != "add" or not (only_leads_on or path in above_held):
            if path not in above_held:  # what is held must be spelled out
                trees.add(path)
            yield path + "/"


def _reached_hosts(policy: Policy, report: Report) -> Iterator[str | HostEntry]:
    """Yield an entry for each host, which permits no more than the run's own did and only the methods that it used."""
    allow, entries = allowlist(policy), policy.network.allow[0].values
    for contact in report.network:
        to = hosts.Destination(contact["host"], contact["port"])
        listed = [entry for entry in entries if hosts.permits((hosts.parse_rules(entry),), to)]
        if not (contact["allowed"] and listed and hosts.permits(allow, to)):  # the others are implied
            continue
        name = hosts.entry_for(to)
        if not hosts.permits_anything(allow, to):
            yield from listed
        elif hosts.lists_exactly(allow, to):
            yield str(to)
        elif contact["mode"] == "inspected" and contact["methods"]:
            yield HostEntry(name, tuple(sorted(contact["methods"])))
        else:
            yield name


def _remarks(report: Report, remaining: list[Finding]) -> Iterator[str]:
    """Yield notes for the user. The command chose the names in them, so repr keeps each to one printable line."""
    if report.command.exit_code:
        yield f"the command exited with {report.command.exit_code}, so its work may be incomplete"
    for contact in [contact for contact in report.network if not contact["allowed"]][:50]:
        to = hosts.Destination(contact["host"], contact["port"])
        yield f"denied host, for network.allow if it is needed: {str(to)!r}"
    blamed = {finding.path for finding in remaining}
    others = [finding for finding in report.findings if finding.path not in blamed and finding.action != "warn"]
    for finding in (*remaining, *others)[:50]:
        if finding.rule == "builtin.held" and finding in others:
            yield f"allowed by name, though the host or CI runs it unasked: {finding.path!r}"
        elif finding.rule != "write.max_deletes":
            yield f"will not land ({finding.rule}): {finding.path or finding.message!r}"
