"""A run's commits, branches and tags in a bundle."""

import os
import tempfile
from collections.abc import Callable, Iterable, Sequence

from sandboxrun.errors import UsageError
from sandboxrun.fs.paths import name_of
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.git.commits import index_pack, open_commits
from sandboxrun.git.refs import head_of, is_branch_or_tag, plain_files, tips, written_refs
from sandboxrun.git.replay import landing_ids, pack_of
from sandboxrun.git.scratch import GitBaseline, load_git_baselines, make_scratch_gits
from sandboxrun.repo.edits import between
from sandboxrun.repo.git import Git, GitError, as_lines, read_or_empty, write_files
from sandboxrun.repo.state import RunFolder
from sandboxrun.store.bundle import BundleCommits, BundleReader
from sandboxrun.workspace.repository import Repository


def export_commits(
    repository: Repository, run: RunFolder, folder: str
) -> tuple[tuple[BundleCommits, ...], dict[str, str]]:
    """Describe what `git: follow` would land. Also return the path of each member that holds its objects."""
    entries, members = [], dict[str, str]()
    for number, (kept, checkout, git) in enumerate(open_commits(repository, run)):
        ids = landing_ids(git, checkout, kept, kept.followed)
        moved = {ref: ids.get(new, new) for ref, (_, new) in kept.refs.items()}
        first, last = (ids.get(head, head) for head in kept.heads)
        tips = [*moved.values(), *([ids.get(kept.last, kept.last)] if kept.last else [])]
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as pack:
            pack.write(pack_of(git, kept, ids, tips))
        with Tree(git.git_dir) as tree:
            lfs = {name_of(path): f"{git.git_dir}/{path}" for path in plain_files(tree, "lfs")}
        members |= {f"commits/{number}": pack.name} | {f"lfs/{number}/{oid}": path for oid, path in lfs.items()}
        entries.append(BundleCommits(kept.path, kept.head, (first, last), moved, tuple(lfs)))
    return tuple(entries), members


def import_commits(repository: Repository, run: RunFolder, reader: BundleReader) -> None:
    """Write the bundle's commits into scratch .git folders, from which they are taken as a command's would be."""
    make_scratch_gits(repository, run, {})
    _install(repository, run, reader.manifest.commits, reader.read_content)


def carry_commits(repository: Repository, earlier: RunFolder, run: RunFolder) -> None:
    """Give a run that goes on from an earlier one that run's commits, branches and HEAD."""
    entries, members = export_commits(repository, earlier, run.scratch)
    _install(repository, run, entries, lambda name: [read_or_empty(members[name])])


def _install(
    repository: Repository, run: RunFolder, entries: Sequence[BundleCommits], read: Callable[[str], Iterable[bytes]]
) -> None:
    baselines = {baseline.path: baseline for baseline in load_git_baselines(run)}
    checkouts = {checkout.path: checkout for checkout in repository.checkouts}
    for number, entry in enumerate(entries):
        if not (baseline := baselines.get(entry.checkout)):
            problem = f"the bundle has commits for {entry.checkout or 'the top folder'}, where git is hidden or missing"
            raise UsageError(problem, "import it into a clone, or under a policy with `git: scratch`")
        scratch = os.path.join(run.files, entry.checkout, ".git")
        _save(f"{scratch}/objects/pack/pack-0.pack", read(f"commits/{number}"))
        for oid in entry.lfs:
            _save(f"{scratch}/lfs/objects/{oid[:2]}/{oid[2:4]}/{oid}", read(f"lfs/{number}/{oid}"))
        try:
            git = index_pack(
                checkouts[entry.checkout], f"{scratch}/objects/pack/pack-0.pack", f"{run.scratch}/{number}"
            )
            _write_refs(scratch, entry, baseline, run.id)
            _update_index(git, scratch, baseline, entry)
        except GitError as error:
            hint = "fetch the commit on which the run began, or export the run again"
            raise UsageError(f"the bundle's commits cannot be read: {error.cause}", hint) from None


def _update_index(git: Git, scratch: str, baseline: GitBaseline, entry: BundleCommits) -> None:
    """Make the scratch index agree with the new HEAD. This fails if a reference names an object that is missing."""
    if missing := set(entry.refs.values()).difference(git.sizes(filter(str.isalnum, entry.refs.values()))):
        raise GitError("cat-file", git.root, f"{min(missing)[:64]} is missing")
    with Tree(scratch) as tree:
        head = tips(written_refs(tree)).get("HEAD")
    if head and head != baseline.base and not baseline.view.is_cut:
        rows = (f"{e.mode} {e.id}\t{e.path}" for e in sorted(between(git, baseline.head, head), key=lambda e: e.mode))
        variables = {"GIT_INDEX_FILE": f"{scratch}/index"}
        git.git("update-index", "-z", "--index-info", stdin=as_lines(rows, "\0"), variables=variables)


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
