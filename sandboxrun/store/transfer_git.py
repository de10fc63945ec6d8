"""A run's commits, branches and tags in a bundle."""

import os
import tempfile
from collections.abc import Iterable

from sandboxrun.errors import UsageError
from sandboxrun.fs.paths import name_of
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.git.commits import index_pack, open_commits
from sandboxrun.git.refs import head_of, is_branch_or_tag, plain_files
from sandboxrun.git.replay import landing_ids, pack_of
from sandboxrun.git.scratch import GitBaseline, load_git_baselines, make_scratch_gits
from sandboxrun.repo.git import GitError, as_lines, write_files
from sandboxrun.repo.state import RunFolder
from sandboxrun.store.bundle import BundleCommits, BundleReader
from sandboxrun.workspace.repository import Repository


def export_commits(repository: Repository, run: RunFolder) -> tuple[tuple[BundleCommits, ...], dict[str, str]]:
    """Describe what `git: follow` would land. Also return the path of each member that holds its objects."""
    entries, members = [], dict[str, str]()
    for number, (kept, checkout, git) in enumerate(open_commits(repository, run)):
        ids = landing_ids(git, checkout, kept, kept.followed)
        moved = {ref: ids.get(new, new) for ref, (_, new) in kept.refs.items()}
        first, last = (ids.get(head, head) for head in kept.heads)
        tips = [*moved.values(), *([ids.get(kept.last, kept.last)] if kept.last else [])]
        with tempfile.NamedTemporaryFile(dir=run.scratch, delete=False) as pack:
            pack.write(pack_of(git, kept, ids, tips))
        with Tree(git.git_dir) as tree:
            lfs = {name_of(path): f"{git.git_dir}/{path}" for path in plain_files(tree, "lfs")}
        members |= {f"commits/{number}": pack.name} | {f"lfs/{number}/{oid}": path for oid, path in lfs.items()}
        entries.append(BundleCommits(kept.path, kept.head, (first, last), moved, tuple(lfs)))
    return tuple(entries), members


def import_commits(repository: Repository, run: RunFolder, reader: BundleReader) -> None:
    """Write the bundle's commits into scratch .git folders, from which they are taken as a command's would be."""
    make_scratch_gits(repository, run, {})
    baselines = {baseline.path: baseline for baseline in load_git_baselines(run)}
    checkouts = {checkout.path: checkout for checkout in repository.checkouts}
    for number, entry in enumerate(reader.manifest.commits):
        if not (baseline := baselines.get(entry.checkout)):
            problem = f"the bundle has commits for {entry.checkout or 'the top folder'}, where git is hidden or missing"
            raise UsageError(problem, "import it into a clone, or under a policy with `git: scratch`")
        scratch = os.path.join(run.files, entry.checkout, ".git")
        _save(f"{scratch}/objects/pack/pack-0.pack", reader.read_content(f"commits/{number}"))
        for oid in entry.lfs:
            _save(f"{scratch}/lfs/objects/{oid[:2]}/{oid[2:4]}/{oid}", reader.read_content(f"lfs/{number}/{oid}"))
        try:
            index_pack(checkouts[entry.checkout], f"{scratch}/objects/pack/pack-0.pack", f"{run.scratch}/{number}")
        except GitError as error:
            hint = "fetch the commit on which the run began, or export the run again"
            raise UsageError(f"the bundle's commits cannot be read: {error.cause}", hint) from None
        _write_refs(scratch, entry, baseline, run.id)


def _write_refs(scratch: str, entry: BundleCommits, baseline: GitBaseline, run_id: str) -> None:
    """Set the references that the run moved. HEAD moves as in the run only if it is where the run began."""
    (first, last), refs = entry.heads, {ref: id_ for ref, id_ in entry.refs.items() if is_branch_or_tag(ref)}
    is_branch = is_branch_or_tag(last)
    if baseline.head == entry.start and (head_of(baseline.refs) == first or (is_branch and first != last)):
        write_files(scratch, {"HEAD": os.fsencode(f"ref: {last}" if is_branch else last)})
    elif not is_branch and last != entry.start:
        refs[f"refs/heads/sandboxrun/{run_id}"] = last
    for ref in refs.keys() & baseline.refs.keys():  # a loose reference would win over a packed one
        remove(f"{scratch}/{ref}")
    with open(f"{scratch}/packed-refs", "ab") as file:
        file.write(as_lines(f"{id_} {ref}" for ref, id_ in refs.items()))


def _save(path: str, chunks: Iterable[bytes]) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.writelines(chunks)
