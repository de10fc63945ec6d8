"""A repository, a run's folder and the changes between them, made from shell scripts."""

import os
import pickle
import stat
import subprocess
import traceback
from contextlib import suppress

from sandboxrun.fs.tree import Tree, remove
from sandboxrun.judge.changes import Change, entry_of, tree_order
from sandboxrun.promotion.conflicts import ConflictFinder
from sandboxrun.promotion.journal import PromotionSite
from sandboxrun.promotion.recover import recover
from sandboxrun.promotion.transaction import promote, undo

NOBODY = 65534


def sh(script, folder):
    subprocess.run(["sh", "-ec", f"umask 022; {script}"], cwd=folder, env={"PATH": os.defpath}, check=True)


def entries(root, *, unlock=False):
    """Every path's Entry. Closed paths are opened for reading, and with `unlock` stay so, as staged ones are."""
    found = {}

    def visit(tree, path):
        status = tree.stat(path)
        kind, (parent, name) = entry_of(status).kind, tree.at(path)
        lent = {"dir": 0o700, "file": 0o400}.get(kind, 0) & ~status.st_mode if unlock or os.geteuid() else 0
        if lent:
            os.chmod(name, stat.S_IMODE(status.st_mode) | lent, dir_fd=parent)
        content = tree.digest(path) if kind == "file" else tree.readlink(path) if kind == "symlink" else ""
        for child in tree.names(path):
            visit(tree, f"{path}/{child}")
        if lent and not unlock:
            parent, name = tree.at(path)
            os.chmod(name, stat.S_IMODE(status.st_mode), dir_fd=parent)
            status = tree.stat(path)
        found[path] = entry_of(status, content)

    with Tree(root) as tree:
        for name in tree.names(""):
            visit(tree, name)
    return found


def essence(entry):
    return entry and (entry.kind, entry.mode, entry.content)


def picture(root):
    return {path: essence(entry) for path, entry in entries(root).items()}


class Fixture:
    """`start` builds the repository; `command` is what the run did; `litter` adds what must stay behind."""

    def __init__(self, repo_home, state_home, start, command, litter=":"):
        self.repo, self.state, self.run = f"{repo_home}/repo", f"{state_home}/state", f"{state_home}/run"
        self.files = f"{self.run}/files"
        self.site = PromotionSite(self.repo, self.state, self.run)
        for folder in (self.repo, self.state, self.run):
            remove(folder)
            os.mkdir(folder)
        os.mkdir(self.files)
        sh(f"(cd {self.repo}; {start}); {start}; {command}", self.files)
        before, after = entries(self.repo), entries(self.files, unlock=True)
        changes = [
            Change(path, _unread(before.get(path)), after.get(path))
            for path in before | after
            if essence(before.get(path)) != essence(after.get(path))
        ]
        self.changes = sorted(changes, key=tree_order)
        self.start = {path: essence(entry) for path, entry in before.items()}
        self.end = {path: essence(entry) for path, entry in after.items()}
        if litter != ":":
            sh(litter, self.files)

    def conflicts(self, changes=None):
        """Return the conflicts without changing anything, so without looking into unreadable folders."""
        changes = self.changes if changes is None else changes
        with Tree(self.repo) as repo:
            finder = ConflictFinder(self.site, repo, changes, {})
            for change in changes:
                with suppress(PermissionError):
                    finder.add(change)
        return finder.findings

    def promote(self, changes=None, record=lambda: None, **options):
        promote(self.site, self.changes if changes is None else changes, record=record, **options)

    def undo(self, record=lambda: None):
        return undo(self.site, record=record)

    def recover(self):
        return recover(self.repo, self.state, {})

    def only(self, *paths):
        return [change for change in self.changes if change.path in paths]

    def host(self, script):
        sh(script, self.repo)

    def now(self):
        return picture(self.repo)

    def read(self, path):
        with open(os.path.join(self.repo, path)) as file:
            return file.read()


def _unread(entry):
    if entry and entry.kind == "file":
        return type(entry)(entry.kind, entry.mode, entry.size, "", entry.inode, entry.ctime_ns)
    return entry


def forked(action):
    """The child's exit status. What it raises is raised here."""
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            action()
        except BaseException:
            os.write(writer, pickle.dumps(traceback.format_exc()))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        failure = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert not failure, pickle.loads(failure)
    return status


def as_ordinary_user(homes, action):
    def drop():
        if os.geteuid() == 0:
            for home in homes:
                os.chown(home, NOBODY, NOBODY)
            os.setgroups([])
            os.setgid(NOBODY)
            os.setuid(NOBODY)
        action()

    assert forked(drop) == 0
