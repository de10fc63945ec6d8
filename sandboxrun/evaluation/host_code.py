"""Holding what the host would run or obey unasked, where a path's name alone does not show that."""

import os
from collections.abc import Collection, Mapping, Sequence

from sandboxrun import log
from sandboxrun.errors import PolicyError
from sandboxrun.evaluation.manifests import MANIFESTS, Manifest, strings_in
from sandboxrun.evaluation.tool_settings import SETTINGS, commands_in, is_shell
from sandboxrun.fs.host import head, names_in, resolve_on_host
from sandboxrun.fs.paths import is_within, join, name_of, parent_of, relative_to, resolve
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import link_text
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.paths import PathJudge
from sandboxrun.policy.load import Source, parse_policy, shipped_folder
from sandboxrun.repo.commands import scripts_of
from sandboxrun.repo.state import config_folder
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.states import ChangedTree, Patch, TreeState, WorkingTree

_MAX_BYTES = 1 << 20
_TOO_LARGE = "\\"  # stands for such a file's text, and makes a manifest count as one that could hold anything
_MAX_NAMED = 20
_YAML = (".yaml", ".yml")
_OWN_SETTINGS = ("policies", "agents", "toolchains")  # in the config folder
_SOUGHT = frozenset(name.partition("/")[0] for name in (*SETTINGS, *MANIFESTS))


def judge_host_code(
    repository: Repository, tree: Tree, base: TreeState, patch: Patch, earlier: Sequence[Finding]
) -> list[Finding]:
    """Hold install-time scripts, the scripts that settings name, and policy files, and name the added dependencies.

    The changes apply to `base`. The settings that they leave alone are read from `tree`, which has the user's files.
    """
    changed = {c.path for c in patch.changes if any(entry and entry.kind != "dir" for entry in (c.before, c.after))}
    with Tree(patch.files) as files:
        search = _Search(repository, ChangedTree(WorkingTree(tree), files, patch.changes), changed)
        search.read_git_hooks()
        search.read_settings()
        warnings = search.read_manifests(base)
        search.read_policies()
        search.read_own_settings()
    search.reasons = {path: why for path, why in repository.earlier.held.items() if path in changed} | search.reasons
    if not search.reasons:
        return warnings
    by_name = PathJudge(repository.rules, repository.facts(tree, {}))  # what it holds, write.allow may have released
    stopped = {finding.path for finding in earlier if finding.action != "warn"}
    return warnings + [
        Finding("builtin.held", "hold", f"{reason}; name it in write.allow to let it land", path)
        for path, reason in sorted(search.reasons.items())
        if path not in stopped
        and not repository.rules.allow[0].spells_out(path, by_name.status(path, False).held_at or path)
    ]


class _Search:
    """Collects the reasons to hold changed paths, from the repository as it would be with the changes."""

    def __init__(self, repository: Repository, after: TreeState, changed: Collection[str]) -> None:
        self.reasons: dict[str, str] = {}
        self._repository, self._after, self._changed = repository, after, changed
        self._home = repository.caller.environ.get("HOME", "")
        self._commands: dict[str, list[str]] = {}  # by the folder that they run in
        self._followed: set[tuple[str, str]] = set()
        self._policy_names = _policy_names(repository.caller.environ)
        self._found = sorted(self._find(_SOUGHT | self._policy_names))

    def _find(self, names: frozenset[str]) -> set[str]:
        """Return the paths that have one of these names, from the survey and the changes."""
        survey = self._repository.survey
        # Each name starts with a dot or is that of a JSON, YAML or TOML file, which rules out most folders quickly.
        listings = ((folder, "/" + listed[3]) for folder, listed in survey.folders.items())
        likely = (folder for folder, text in listings if "/." in text or ".json" in text or "ml" in text)
        folders = (each for each in likely if "node_modules" not in each and "/site-packages" not in each)
        found = {join(folder, name) for folder in folders for name in names.intersection(survey.names(folder))}
        return found.union(path for path in self._changed if name_of(path) in names)

    def read_git_hooks(self) -> None:
        for checkout in self._repository.checkouts:
            folder = checkout.hooks_folder
            for name in (name for name in names_in(folder) if not name.endswith(".sample")):
                text = head(f"{folder}/{name}", _MAX_BYTES).decode(errors="replace")
                if is_shell(name, text):
                    self._follow(text, checkout.path, os.path.realpath(folder), f"git's {name} hook")

    def read_settings(self) -> None:
        for top in self._found:
            folder = parent_of(top)
            for name in (name for name in SETTINGS if name.partition("/")[0] == name_of(top)):
                paths = [join(folder, name)]
                if name.endswith("*"):
                    place = _resolve(self._after, top + name[len(name_of(top)) : -2])[0]
                    paths = [join(place, each) for each in sorted(self._after.names(place))] if place else []
                for path in paths:
                    text = self._hold(path, f"the host obeys this unasked, as {path}")
                    if text and (is_shell(name_of(path), text) or not name.endswith("*")):
                        for command in commands_in(name, text):
                            self._follow(command, folder, parent_of(path), path)

    def read_manifests(self, base: TreeState) -> list[Finding]:
        """Hold what the manifests run unasked, and return the warnings on their new dependencies."""
        warnings = []
        for path in (path for path in self._found if name_of(path) in MANIFESTS):
            folder, (target, steps) = parent_of(path), _resolve(self._after, path)
            new = Manifest(text := _read(self._after, target))
            for command in strings_in(new.automatic(self._commands.get(folder, ()))):
                self._follow(command, folder, folder, path)
            if not (changed := [step for step in steps if step in self._changed]):
                continue
            old, callers = Manifest(_read(base, _resolve(base, path)[0])), self._commands.get(folder, ())
            before = {} if text == _TOO_LARGE else old.automatic(callers)
            if names := [name for name, value in new.automatic(callers).items() if before.get(name) != value]:
                reason = f"changes what runs on installing or committing: {_listed(names)}"
                self.reasons |= dict.fromkeys(changed, reason)
            if added := new.dependencies() - old.dependencies():
                warnings.append(Finding("builtin.dependencies", "warn", f"adds dependencies: {_listed(added)}", path))
        return warnings

    def read_policies(self) -> None:
        """Hold what `--policy NAME.yaml` would find first. Below the top, such a name is mostly another tool's file."""
        for path in (path for path in self._found if name_of(path) in self._policy_names):
            target, steps = _resolve(self._after, path)
            changed = [step for step in steps if step in self._changed]
            if changed and ("/" not in path or _is_policy(path, _read_bytes(self._after, target))):
                self.reasons |= dict.fromkeys(changed, f"`--policy {name_of(path)}` would find this first")

    def read_own_settings(self) -> None:
        """Hold the user's policies and profiles, and the links to them, as in a repository of dotfiles."""
        repo, config = self._repository.path, os.path.abspath(config_folder(self._repository.caller.environ))
        for folder in (f"{config}/{name}" for name in _OWN_SETTINGS):
            for place in (folder, *(f"{folder}/{name}" for name in names_in(folder))):
                found = resolve_on_host(place)
                steps = {relative_to(f"/{step}", repo) for step in found.visited if is_within(f"/{step}", repo)}
                for path in self._changed if steps or is_within(repo, f"/{found.path}") else ():
                    if path in steps or (found.path and is_within(f"{repo}/{path}", f"/{found.path}")):
                        self.reasons[path] = f"later runs obey this unasked, through {place}"

    def _follow(self, text: str, cwd: str, own_folder: str, source: str) -> None:
        """Hold the scripts that shell text runs, and those that shell scripts among them run in turn."""
        pending, repo = [(text, own_folder)], self._repository.path
        for text, own_folder in pending:
            self._commands.setdefault(cwd, []).append(text)
            scripts = scripts_of(text, self._home)
            paths = {os.path.normpath(os.path.join(repo, f, script)) for script in scripts for f in (cwd, own_folder)}
            for path in sorted(relative_to(path, repo) for path in paths if is_within(path, repo)):
                if (cwd, path) not in self._followed:
                    self._followed.add((cwd, path))
                    content = self._hold(path, f"the host runs this unasked, through {source}")
                    if content and is_shell(name_of(path), content):
                        pending.append((content, parent_of(path)))

    def _hold(self, path: str, reason: str) -> str:
        """Hold a change of the file or of a link on the way to it, and return the file's text."""
        target, steps = _resolve(self._after, path)
        for step in steps:
            self._repository.earlier.held.setdefault(step, reason)
            if step in self._changed:
                self.reasons.setdefault(step, reason)
        return _read(self._after, target)


def _resolve(state: TreeState, path: str) -> tuple[str | None, list[str]]:
    """Return where a path leads, and the links on the way together with that place."""
    if "\0" in path:
        return None, []
    found = resolve(path, lambda step: link_text(state.lookup(step)), state.root)
    return found.path, [*found.links, *filter(None, [found.path])]


def _read_bytes(state: TreeState, path: str | None) -> bytes:
    if path and (entry := state.lookup(path)) and entry.kind == "file":
        with log.best_effort(f"read {path}"):
            tree, place = state.content_of(path)
            return _TOO_LARGE.encode() if (data := tree.read(place, _MAX_BYTES)) is None else data
    return b""


def _read(state: TreeState, path: str | None) -> str:
    return _read_bytes(state, path).decode(errors="replace").removeprefix("\ufeff")


def _policy_names(environ: Mapping[str, str]) -> set[str]:
    """Return the names of the shipped and the user's policies, with either ending."""
    names = (*names_in(f"{config_folder(environ)}/policies"), *names_in(shipped_folder()))
    return {name.rpartition(".")[0] + ending for name in names if name.endswith(_YAML) for ending in _YAML}


def _is_policy(path: str, data: bytes) -> bool:
    try:
        parse_policy([Source(path, data)])
    except PolicyError:
        return False
    return True


def _listed(names: Collection[str]) -> str:
    rest = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(name[:100] for name in sorted(names)[:_MAX_NAMED]) + rest
