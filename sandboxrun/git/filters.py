"""Git's content filters, such as git-crypt. They may hold a key, so apart from LFS none runs inside the sandbox.

Instead, the user's own git decodes what the command checked out, and encodes what it committed. A filter
whose program a run could have written is never run, and what would have needed it does not land.
"""

import os
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.errors import HostError
from sandboxrun.fs.paths import join, relative_to
from sandboxrun.fs.tree import NEW_FILE, Tree, opened, remove
from sandboxrun.git.lfs import LFS_HEADER
from sandboxrun.judge.changes import Change
from sandboxrun.judge.findings import Finding
from sandboxrun.linux.libc import closing_fd
from sandboxrun.repo.blobs import streamed_blob_id
from sandboxrun.repo.edits import LINK, Edit
from sandboxrun.repo.git import Checkout, Git, GitError
from sandboxrun.repo.settings import as_variables
from sandboxrun.repo.state import RunFolder
from sandboxrun.workspace.states import entry_at, set_aside

_ENCODED = (LFS_HEADER, b"\0GITCRYPT\0")
_OFFLINE = as_variables(("lfs.url", "file:///dev/null"))
_CONVERSIONS = ("text", "eol", "crlf", "ident", "filter", "working-tree-encoding")


def filtered_paths(checkout: Checkout, paths: Collection[str]) -> dict[str, str]:
    """Return the name of each path's filter, where the user's settings define that filter."""
    defined = {key[len("filter.") :].rpartition(".")[0] for key, _ in checkout.config if key.startswith("filter.")}
    found = checkout.attributes(paths, "filter") if defined and paths else {}
    return {path: values["filter"] for path, values in found.items() if values["filter"] in defined}


def _unrunnable(checkout: Checkout, filters: Mapping[str, str], step: str) -> dict[str, str]:
    """Return those of the filtered paths for which the step, clean or smudge, is one that we never run."""
    unsafe = checkout.unsafe_filters() if filters else set()
    return {p: name for p, name in filters.items() if unsafe & {f"filter.{name}.{step}", f"filter.{name}.process"}}


def judge_encoding(checkout: Checkout, edits: list[Edit]) -> list[Finding]:
    """Refuse each new blob that needs a filter which we never run."""
    if not checkout.unsafe_filters():
        return []
    files = {edit.path: edit.id for edit in edits if edit.has_blob and edit.mode != LINK}
    blocked = _unrunnable(checkout, filtered_paths(checkout, files), "clean")
    known = checkout.sizes(files[path] for path in blocked)
    message = "needs the filter '{}', which a run could have written; land the files, and commit them yourself"
    return [
        Finding("builtin.filter", "refuse", message.format(name), join(checkout.path, path))
        for path, name in blocked.items()
        if files[path] not in known
    ]


def converted_paths(checkout: Checkout, paths: Collection[str]) -> Collection[str]:
    """Return the paths whose files may differ from their blobs, as by their line ends or their encoding."""
    is_automatic = dict(checkout.config).get("core.autocrlf", "false").lower() not in ("false", "input")
    return paths if is_automatic or not paths else checkout.attributes(paths, *_CONVERSIONS)


def checked_out(checkout: Checkout, id_: str, path: str, stdout: int | None = None) -> bytes:
    """Return a blob as the user's git would write it to the path."""
    return checkout.git("cat-file", "--filters", f"--path={path}", id_, stdout=stdout, variables=_OFFLINE)


def decode_files(checkout: Checkout, run: RunFolder, changes: dict[str, Change]) -> list[Finding]:
    """Decode each file that git wrote as it is stored, and update `changes`, which are by path within the checkout.

    A file that stays encoded never replaces a real one. It is set aside, and the run is held.
    """
    written = [path for path, change in changes.items() if change.after and change.after.size]
    filters, findings = filtered_paths(checkout, written), []
    with Tree(run.files) as files, Tree(checkout.root) as host:
        ids = {path: _blob_id(checkout, files, changes[path].path) for path in filters}
        stored, blocked = checkout.sizes(ids.values()), _unrunnable(checkout, filters, "smudge")
        for path, id_ in ids.items():
            change = changes[path]
            assert change.after
            stays_encoded = id_ in stored and path in blocked
            if id_ in stored and not stays_encoded:
                with log.best_effort(f"decode {path}", GitError):
                    size = _decode(checkout, run, files, id_, change.path)
                    changes[path] = change = replace(change, after=replace(change.after, size=size))
            if change.before and change.after and change.before.kind == "file" and host.stat(path):
                if change.before.mode == change.after.mode and host.digest(path) == files.digest(change.path):
                    del changes[path]
                    continue
                stays_encoded |= _is_encoded(files, change.path) and not _is_encoded(host, path)
            if stays_encoded:
                set_aside(run, changes.pop(path).path)
                message = f"git wrote it without the filter '{filters[path]}', so it is left out, in {run.set_aside}"
                findings.append(Finding("builtin.filter", "hold", message, change.path))
    return findings


def encode_edits(git: Git, checkout: Checkout, edits: list[Edit]) -> list[Edit]:
    """Pass each new blob through its filter, as `git add` on the host would. The results are stored in `git`."""
    for finding in judge_encoding(checkout, edits):
        raise HostError(f"a commit of {finding.path} {finding.message}", "apply without --commits")
    files = [edit for edit in edits if edit.has_blob and edit.mode != LINK]
    filters = filtered_paths(checkout, [edit.path for edit in files])
    known = checkout.sizes(edit.id for edit in files if edit.path in filters)
    encoded = {}
    for edit in files:
        if edit.path in filters and edit.id not in known:
            content = git.contents([edit.id])[0] or b""
            if not content.startswith(_ENCODED):
                settings = as_variables((f"filter.{filters[edit.path]}.required", "true"))
                settings["GIT_OBJECT_DIRECTORY"] = f"{git.git_dir}/objects"
                id_ = checkout.git(
                    "hash-object", "-w", f"--path={edit.path}", "--stdin", stdin=content, variables=settings
                )
                encoded[edit] = replace(edit, id=id_.decode().strip())
    return [encoded.get(edit, edit) for edit in edits]


def _blob_id(checkout: Checkout, tree: Tree, path: str) -> str:
    entry = entry_at(tree, path)
    return streamed_blob_id(checkout.object_format, entry.size if entry else 0, tree.chunks(path))


def _decode(checkout: Checkout, run: RunFolder, files: Tree, id_: str, path: str) -> int:
    """Replace a file of the workspace by the decoded blob, and return its size."""
    remove(decoded := f"{run.scratch}/decoded")
    with opened(decoded, NEW_FILE) as fd:
        checked_out(checkout, id_, relative_to(path, checkout.path), fd)
        parent, name = files.at(path)
        os.rename(decoded, name, dst_dir_fd=parent)
        return os.fstat(fd).st_size


def _is_encoded(tree: Tree, path: str) -> bool:
    with closing_fd(tree.open(path)) as fd:
        return os.read(fd, 64).startswith(_ENCODED)
