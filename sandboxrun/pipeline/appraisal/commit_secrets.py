"""The secret scan of one commit: its branch's name, its message and what it adds."""

import os
from collections.abc import Iterator, Mapping, Sequence

from sandboxrun.fs.tree import CHUNK, Tree
from sandboxrun.judge.content import SECRET, Piece, pieces, whole
from sandboxrun.judge.findings import Finding
from sandboxrun.pipeline.appraisal.secrets import content_findings
from sandboxrun.pipeline.scene import Scene
from sandboxrun.workspace.git.edits import ABSENT, SUBMODULE, Edit
from sandboxrun.workspace.git.harvest import Commit
from sandboxrun.workspace.git.host import Git
from sandboxrun.workspace.listing import join

_BLOBS_AT_ONCE = 64


def secrets_in(scene: Scene, git: Git, top: str, commit: Commit, edits: Sequence[Edit]) -> list[Finding]:
    """Warnings are left to the scan of the final files."""
    new_ids = {join(top, edit.path): edit.id for edit in edits if edit.has_blob}
    old_ids = {join(top, edit.path): edit.old_id for edit in edits if edit.old_mode not in (ABSENT, SUBMODULE)}

    def new() -> Iterator[Piece]:
        yield whole("", os.fsencode(commit.tip), "the branch's name")
        yield whole("", git.contents([commit.id])[0] or b"", "the message")
        yield from (whole(path, os.fsencode(path), "the name") for path in new_ids if path not in old_ids)
        yield from _blobs(scene, git, new_ids)

    def old(only: str | None) -> Iterator[Piece]:
        ids = old_ids if only is None else {path: old_ids[path] for path in old_ids.keys() & {only}}
        return _blobs(scene, git, {path: id_ for path, id_ in ids.items() if not scene.survey.is_hidden(path)})

    return [finding for finding in content_findings(scene, new(), old) if finding.rule == SECRET]


def _blobs(scene: Scene, git: Git, ids: Mapping[str, str]) -> Iterator[Piece]:
    sizes = git.lines("cat-file", "--batch-check=%(objectsize)", given=ids.values()) if ids else []
    small = []
    for path, size in zip(ids, sizes, strict=True):
        if size.isdigit() and int(size) > CHUNK:
            yield from pieces(path, _unpacked(scene, git, ids[path]))
        else:
            small.append(path)
    for start in range(0, len(small), _BLOBS_AT_ONCE):
        paths = small[start : start + _BLOBS_AT_ONCE]
        for path, data in zip(paths, git.contents([ids[path] for path in paths]), strict=True):
            yield whole(path, data or b"")


def _unpacked(scene: Scene, git: Git, id_: str) -> Iterator[bytes]:
    """By way of a file, so that a large blob is never held whole."""
    name = Git(git.program, scene.run.scratch, git.git_dir, scene.caller.environ).lines("unpack-file", id_)[0]
    with Tree(scene.run.scratch) as scratch:
        yield from scratch.chunks(name)
    os.unlink(f"{scene.run.scratch}/{name}")
