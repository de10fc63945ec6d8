"""Gathers what the judge needs to know about the repository."""

import os
from collections.abc import Iterable

from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Entry
from sandboxrun.judge.facts import Facts
from sandboxrun.policy.patterns import ancestors, is_within
from sandboxrun.policy.rules import Rules
from sandboxrun.workspace.git.host import Checkout
from sandboxrun.workspace.listing import join
from sandboxrun.workspace.scan import entry_at
from sandboxrun.workspace.survey import Survey


class _Tracked:
    """Reads an index only when asked, which is only when something would be discarded."""

    def __init__(self, checkouts: list[Checkout]) -> None:
        self._checkouts = checkouts

    def __contains__(self, path: object) -> bool:
        return any(
            str(path).removeprefix(checkout.path).lstrip("/") in checkout.tracked
            for checkout in self._checkouts
            if is_within(str(path), checkout.path)
        )


def gather_facts(repo: Tree, survey: Survey, rules: Rules, checkouts: list[Checkout], paths: dict[str, bool]) -> Facts:
    """`paths` are those to be judged, each with whether it is a folder."""

    def lookup(path: str) -> Entry | None:
        try:
            return entry_at(repo, path)
        except OSError:  # out of our reach, so out of a link's too
            return None

    run_by_host = (place for checkout in checkouts for place in checkout.run_by_host())
    policy_paths = (place for layer in rules.policy.layers for place in _on_the_way(layer.path))
    return Facts(
        root=survey.repo,
        lookup=lookup,
        hidden=survey.hidden,
        virtualenvs=frozenset(survey.virtualenvs),
        ignored=_ignored(repo, checkouts, paths) if rules.discards_ignored else frozenset(),
        tracked=_Tracked(checkouts),
        host_runs=_relative(survey.repo, run_by_host) | survey.host_runs,
        policy_files=_relative(survey.repo, policy_paths),
    )


def _relative(repo: str, places: Iterable[str]) -> frozenset[str]:
    return frozenset(place[len(repo) + 1 :] for place in places if place.startswith(repo + "/"))


def _on_the_way(file: str) -> list[str]:
    """The file, and the links that lead to it."""
    links = (path for path in (file, *ancestors(file)) if os.path.islink(path))
    return [os.path.realpath(file), *(f"{os.path.realpath(os.path.dirname(p))}/{os.path.basename(p)}" for p in links)]


def _ignored(repo: Tree, checkouts: list[Checkout], paths: dict[str, bool]) -> set[str]:
    """Each path is put to the nearest checkout above it."""
    by_root = {checkout.path: checkout for checkout in checkouts}
    owners: dict[str, str | None] = {"": "" if "" in by_root else None}
    questions: dict[str | None, list[str]] = {root: [] for root in (*by_root, None)}

    def owner_of(folder: str) -> str | None:
        if folder not in owners:
            above = owner_of(folder.rpartition("/")[0])
            entry = entry_at(repo, folder)
            is_link = entry is not None and entry.kind == "symlink"  # git refuses to answer for what lies beyond one
            owners[folder] = None if is_link else folder if folder in by_root else above
            questions[None if is_link else above].append(folder + "/")
        return owners[folder]

    for path, is_dir in paths.items():
        if is_dir:
            owner_of(path)
        else:
            questions[owner_of(path.rpartition("/")[0])].append(path)
    return {
        join(root, path)
        for root, checkout in by_root.items()
        if questions[root]
        for path in checkout.ignored(path[len(root) :].lstrip("/") for path in questions[root])
    }
