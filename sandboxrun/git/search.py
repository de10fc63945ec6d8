"""Searching a history for the versions of secret files. Each commit is searched once, and the results are stored."""

import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import partial

from sandboxrun.fs.paths import join
from sandboxrun.git.lfs import LFS_HEADER
from sandboxrun.git.stored_set import StoredSet, batches
from sandboxrun.git.versions import TreePair, Version, versions_between, versions_of_merges
from sandboxrun.git.view import HistoryRequest
from sandboxrun.judge.builtin import is_too_deep
from sandboxrun.repo.edits import empty_tree
from sandboxrun.secrets.files import is_hidden_file, listed_among

_OBJECTS_PER_CALL = 200_000
_COMMITS_PER_CALL = 50_000
_BLOBS_PER_CALL = 500


class HistorySearch:
    def __init__(self, request: HistoryRequest, database: sqlite3.Connection) -> None:
        self._request, self._checkout = request, request.checkout
        self.checked = StoredSet(database, "checked")  # every object so far, except blobs with no known path
        self._versions = StoredSet(database, "versions")  # each path with each of its blobs
        self._secret = StoredSet(database, "secret")  # those that their name, the policy or their content hides
        self._treeless = StoredSet(database, "treeless")  # commits whose files a partial clone may fetch later

    def add_objects(self, ids: Iterable[str]) -> None:
        """Search the commits among these objects, and those whose trees were missing before."""
        commits = list(self._treeless)
        for batch in batches(self.checked.lacking(ids), _OBJECTS_PER_CALL):
            kinds = self._checkout.lines("cat-file", "--batch-check=%(objecttype)", "--buffer", given=batch)
            commits += (id_ for id_, kind in zip(batch, kinds, strict=True) if kind == "commit")
            self.checked.add(id_ for id_, kind in zip(batch, kinds, strict=True) if kind in ("tree", "tag"))
        treeless = [id_ for batch in batches(commits, _COMMITS_PER_CALL) for id_ in self._add_commits(batch)]
        self._treeless.clear()
        self._treeless.add(treeless)
        self.checked.add(commits)

    def add_files_of(self, commit: str) -> None:
        pairs = [TreePair(empty_tree(self._checkout), tree) for tree, _ in self._describe([commit]).values()]
        self.add_versions(versions_between(self._checkout, pairs))

    def add_versions(self, groups: Iterable[list[Version]]) -> None:
        def record() -> Iterator[str]:
            for versions in groups:
                self._secret.add(map("\0".join, self._secret_among(versions)))
                self._versions.add(map("\0".join, versions))
                yield from {id_ for _, id_ in versions}

        self.checked.add(record())

    def hidden(self) -> set[Version]:
        """Return each version that the command must not read."""
        found = set(self._secret)
        for path in self._request.hidden_here:
            found.update(self._versions.with_prefix(path + "/"), self._versions.with_prefix(path + "\0"))
        return {(path, id_) for path, _, id_ in (version.partition("\0") for version in found)}

    def _add_commits(self, ids: list[str]) -> list[str]:
        """Search what each commit adds to its parents, or all of it if their trees are missing.

        Return the commits whose own tree is missing.
        """
        commits = self._describe(ids)
        earlier = self._describe({id_ for _, parents in commits.values() for id_ in parents} - commits.keys())
        trees = {id_: tree for id_, (tree, _) in (commits | earlier).items()}
        nothing = empty_tree(self._checkout)
        missing = set(self.checked.lacking(sorted(trees.values()))) - {nothing}
        pairs, merges, treeless = [], [], []
        for id_, (tree, parents) in commits.items():
            if tree in missing:
                treeless.append(id_)
            elif not parents or any(trees[parent] in missing for parent in parents):
                pairs.append(TreePair(nothing, tree))
            elif len(parents) == 1:
                pairs.append(TreePair(trees[parents[0]], tree))
            else:
                merges.append(id_)
        self.add_versions(versions_between(self._checkout, pairs))
        self.add_versions(versions_of_merges(self._checkout, merges))
        return treeless

    def _describe(self, commits: Collection[str]) -> dict[str, tuple[str, list[str]]]:
        """Return the tree and the parents of each commit. They come by date, in which order git reads trees fastest."""
        arguments = ("rev-list", "--no-walk", "--format=%H %T %P", "--stdin")
        lines = self._checkout.lines(*arguments, given=commits) if commits else []
        return {id_: (tree, parents) for id_, tree, *parents in map(str.split, lines[1::2])}

    def _secret_among(self, versions: list[Version]) -> Iterator[Version]:
        hidden, listed = self._classify([path for path, _ in versions])
        yield from (version for version in versions if version[0] in hidden) if hidden else ()
        suspects = defaultdict(set)
        for path, id_ in versions if listed else ():
            if path in listed:
                suspects[id_].add(path)
        for batch in batches(suspects, _BLOBS_PER_CALL):
            present = list(self._checkout.sizes(batch))  # a partial clone may fetch the others
            contents = dict(zip(present, self._checkout.contents(present), strict=True))
            for id_ in batch:
                yield from ((path, id_) for path in suspects[id_] if self._is_secret(path, contents.get(id_)))

    def _classify(self, paths: list[str]) -> tuple[set[str], set[str]]:
        """Return the paths that are hidden whatever they hold, and those whose content decides."""
        rules, hidden, listed = self._request.rules, set[str](), set[str]()
        for top in (join(place, "") for place in self._request.places):
            wholes, folders = [top + path for path in dict.fromkeys(paths)], defaultdict(list)
            hidden.update(
                whole[len(top) :] for whole in (*filter(is_too_deep, wholes), *filter(rules.hide.match, wholes))
            )
            for whole in wholes:
                folder, _, name = whole.rpartition("/")
                folders[folder].append(name)
            found = (join(folder, name) for folder, names in folders.items() for name in listed_among(folder, names))
            listed.update(whole[len(top) :] for whole in found if not rules.is_revealed(whole))
        return hidden, listed - hidden

    def _is_secret(self, path: str, content: bytes | None) -> bool:
        if content is None or content.startswith(LFS_HEADER):
            return True
        wholes = (join(place, path) for place in self._request.places)
        return any(is_hidden_file(whole, partial(bytes, content), "committed") for whole in wholes)
