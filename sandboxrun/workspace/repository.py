"""A repository as one policy sees it: its rules, its survey, its git checkouts and its secrets."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, cached_property
from itertools import filterfalse, islice

from msgspec import Struct

from sandboxrun import log
from sandboxrun.caller import Caller
from sandboxrun.errors import PolicyError, SandboxrunError
from sandboxrun.fs import clock
from sandboxrun.fs.host import resolve_on_host
from sandboxrun.fs.paths import is_within, join, name_of, parent_of, relative_to
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.judge import builtin
from sandboxrun.judge.changes import Change
from sandboxrun.judge.paths import Facts
from sandboxrun.judge.rules import Rules
from sandboxrun.policy.schema import Policy
from sandboxrun.repo.git import Checkout, Git, open_checkouts
from sandboxrun.repo.state import Location, RunFolder, temporary_run
from sandboxrun.secrets.credentials import secrets_in_files
from sandboxrun.secrets.detectors import KnownSecrets, Secret
from sandboxrun.secrets.files import is_secret_name, kind_of
from sandboxrun.secrets.variables import EnvEntry, read_env_entries
from sandboxrun.workspace.listing import files_below
from sandboxrun.workspace.states import WorkingTree, entry_at
from sandboxrun.workspace.survey import Survey, take_survey

_MAX_FILES_BELOW = 200  # of one hidden folder, which may be a large store of data
_MAX_SEARCHED_BYTES = 1 << 24


class EarlierLandings(Struct):
    """What a live run has landed so far. The agent chooses when it lands, so the safeguards count all of it."""

    count: int = 0
    changes: dict[str, Change] = {}  # each from the user's version before the first landing to the latest
    originals: dict[str, str] = {}  # the folder that holds the user's version of each of those paths
    shared: set[str] = set()  # the paths that the user changed between two landings
    created: set[str] = set()  # the paths that quotas have been charged for
    held: dict[str, str] = {}  # each path that the host has been seen to run, with the reason


class Repository:
    def __init__(self, caller: Caller, rules: Rules, survey: Survey) -> None:
        """Open the checkouts, and make the caller redact this repository's secrets from now on."""
        self.caller, self.rules, self.survey = caller, rules, survey
        self.path, self.policy = survey.repo, rules.policy
        self.checkouts = open_checkouts(self.path, survey.checkouts, caller.environ)
        self.is_tracked = cache(self._is_tracked)
        self.catch_up: Callable[[], None] = lambda: None  # learns of the secrets that the host has made during a run
        self.earlier = EarlierLandings()
        caller.add_secrets(lambda: self._secrets)

    @cached_property
    def known_secrets(self) -> KnownSecrets:
        return KnownSecrets(self._secrets)

    @cached_property
    def _secrets(self) -> list[Secret]:
        return self._read_secrets()

    def _read_secrets(self) -> list[Secret]:
        """Read the known values. One that is part of the repository's path, like its name, can be no secret."""
        paths = (path for path in (*self._secret_files(), *self.survey.masked) if "env" in path or kind_of(path))
        found = (*self.caller.own_secrets(self.policy.secret_variables), *secrets_in_files(self.path, paths))
        place = os.fsencode(self.path)
        return [secret for secret in found if secret.is_certain or secret.value not in place]

    def reread_secrets(self) -> None:
        """Add the values that the hidden files hold by now."""
        self._secrets = list(dict.fromkeys((*self._secrets, *self._read_secrets())))
        self.known_secrets = KnownSecrets(self._secrets)
        self.caller.forget_redaction()

    def use_ignore_rules(self, folder: str) -> None:
        """Read the .gitignore files from this copy of them."""
        for checkout in self.checkouts:
            os.makedirs(root := os.path.join(folder, checkout.path), 0o700, exist_ok=True)
            checkout.ignoring = Git(checkout.program, root, checkout.git_dir, self.caller.environ)

    def env_entries(self) -> list[EnvEntry]:
        """Read what the hidden env files define."""
        return read_env_entries(self.path, self._secret_files())

    def _secret_files(self) -> list[str]:
        tops = (top for top in self.survey.secrets if "node_modules/" not in top and not builtin.is_git(name_of(top)))
        with suppress(FileNotFoundError), Tree(self.path) as tree:  # the repository may be gone by now
            return [path for top in tops for path, _ in islice(files_below(tree, top), _MAX_FILES_BELOW)]
        return []

    def _is_tracked(self, secret: Secret) -> bool:
        """Tell whether a visible file that git tracks holds the value, so that whoever has the project knows it."""
        tracked = (join(checkout.path, path) for checkout in self.checkouts for path in sorted(checkout.tracked))
        paths = (path for path in tracked if path not in self.survey.masked)
        with Tree(self.path) as tree:
            for path in filterfalse(self.survey.is_hidden, paths):
                with log.best_effort(f"search {path}"):
                    if secret.value in (tree.read(path, _MAX_SEARCHED_BYTES) or b""):
                        return True
        return False

    def facts(self, tree: Tree, paths: dict[str, bool]) -> Facts:
        """Gather what the judge needs to know. `paths` says of each path to be judged whether it is a folder."""
        hook_and_config_paths = (place for checkout in self.checkouts for place in checkout.hook_and_config_paths())
        resolved = (resolve_on_host(layer.path) for layer in self.policy.layers)
        policy_paths = (f"/{path}" for each in resolved for path in (each.path, *each.links) if path)
        return Facts(
            root=self.path,
            lookup=WorkingTree(tree).lookup,
            hidden=self.survey.hidden,
            harmless=self.survey.harmless,
            masked=self.survey.masked,
            virtualenvs=frozenset(self.survey.virtualenvs),
            ignored=_ignored(tree, self.checkouts, paths) if self.rules.discards_ignored else frozenset(),
            tracked=_Tracked(self.checkouts),
            host_runs=_relative(self.path, hook_and_config_paths) | self.survey.host_runs,
            policy_files=_relative(self.path, policy_paths),
        )


def compile_rules(policy: Policy, repo: str, agent_litter: Iterable[str] = ()) -> Rules:
    def is_folder(path: str) -> bool:
        return os.path.isdir(f"{repo}/{path}") and not os.path.islink(f"{repo}/{path}")

    _refuse_commands_from(repo, policy)
    return Rules(policy, is_folder, is_secret_name, agent_litter)


def _refuse_commands_from(repo: str, policy: Policy) -> None:
    """A clone, or a run that has landed, could have written a policy file in the repository."""
    for layer in policy.layers:
        for rule in (rule for rule in Policy([layer]).credentials if rule.value.from_command):
            if any(is_within(path, repo) for path in (os.path.abspath(layer.path), os.path.realpath(layer.path))):
                problem = f"{rule.source}: credentials: from_command cannot stand in a file of the repository"
                raise PolicyError(problem, f"move the policy out of it, or set {rule.value.env} instead")


def open_repository(caller: Caller, repo: str, rules: Rules, run: RunFolder) -> Repository:
    """Survey the repository as it is now. This starts the run's scratch folder afresh."""
    remove(run.scratch)
    os.mkdir(run.scratch, 0o700)
    started = clock.stamp_for(repo, run.scratch)
    survey = take_survey(repo, rules, caller.environ, f"{run.repo_folder}/listing", run.listing, started)
    repository = Repository(caller, rules, survey)
    if os.path.isdir(run.ignore_rules):
        repository.use_ignore_rules(run.ignore_rules)
    log.debug(f"surveyed {len(survey.folders):,} folders; hidden: {', '.join(sorted(survey.hidden)) or 'nothing'}")
    return repository


def register_secrets(caller: Caller, location: Location, policy: Policy) -> None:
    """Survey a repository only so that the caller redacts every secret that a run there would have known."""
    with log.best_effort("survey the repository", SandboxrunError, OSError), temporary_run(location) as run:
        open_repository(caller, location.repo, compile_rules(policy, location.repo), run)


class _Tracked(Struct):
    """The paths that git tracks. An index is read only on demand, which is when a path would be discarded."""

    checkouts: list[Checkout]

    def __contains__(self, path: object) -> bool:
        above = (checkout for checkout in self.checkouts if is_within(str(path), checkout.path))
        return any(relative_to(str(path), checkout.path) in checkout.tracked for checkout in above)


def _relative(repo: str, places: Iterable[str]) -> frozenset[str]:
    return frozenset(place[len(repo) + 1 :] for place in places if place.startswith(repo + "/"))


def _ignored(repo: Tree, checkouts: list[Checkout], paths: dict[str, bool]) -> set[str]:
    """Return the paths that git ignores, asking the nearest checkout above each."""
    by_root = {checkout.path: checkout for checkout in checkouts}
    owners: dict[str, str | None] = {"": "" if "" in by_root else None}
    queries: dict[str | None, list[str]] = {root: [] for root in (*by_root, None)}

    def owner_of(folder: str) -> str | None:
        if folder not in owners:
            above = owner_of(parent_of(folder))
            entry = entry_at(repo, folder)
            is_link = entry is not None and entry.kind == "symlink"  # git refuses to answer for what lies beyond one
            owners[folder] = None if is_link else folder if folder in by_root else above
            queries[None if is_link else above].append(folder + "/")
        return owners[folder]

    for path, is_dir in paths.items():
        if is_dir:
            owner_of(path)
        else:
            queries[owner_of(parent_of(path))].append(path)
    return {
        join(root, path)
        for root, checkout in by_root.items()
        if queries[root]
        for path in checkout.ignored(relative_to(path, root) for path in queries[root])
    }
