"""`git: follow`: planning which of a run's branches and tags the user's repository takes, and where HEAD goes."""

import os
import re
import shlex
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import partial
from itertools import count

from msgspec import Struct

from sandboxrun.fs.paths import is_within, join
from sandboxrun.git.commits import KeptCommits, not_descending, open_commits
from sandboxrun.git.filters import checked_out
from sandboxrun.git.index import index_edits
from sandboxrun.git.refs import GitUpdate, RefUpdate, short_name
from sandboxrun.git.replay import landing_ids, send_objects
from sandboxrun.git.updates import GitState
from sandboxrun.judge.findings import Finding
from sandboxrun.repo.edits import ABSENT, Edit, between
from sandboxrun.repo.git import Checkout, Git, read_or_empty
from sandboxrun.repo.state import RunFolder
from sandboxrun.workspace.repository import Repository

_MAX_REFS = 1000
_SHOWN = 3


class FollowPlan(Struct):
    updates: list[GitUpdate] = []
    findings: list[Finding] = []
    notes: list[str] = []
    deliveries: list[Callable[[], None]] = []  # each copies the objects that an update needs to the repository


def plan_following(repository: Repository, run: RunFolder, landed: Container[str]) -> FollowPlan:
    """Plan against the references as they are now. Nothing in the user's repository is changed.

    `landed` are the paths that this run has landed already, whose uncommitted changes are not the user's.
    """
    plan = FollowPlan()
    for kept, checkout, git in open_commits(repository, run):
        _Planner(plan, kept, checkout, git, run, landed).add_update()
    return plan


class _Planner:
    def __init__(
        self, plan: FollowPlan, kept: KeptCommits, checkout: Checkout, git: Git, run: RunFolder, landed: Container[str]
    ) -> None:
        self._plan, self._kept, self._checkout, self._git = plan, kept, checkout, git
        self._run, self._own_paths = run, landed
        self._state = GitState(checkout)
        self._ids = landing_ids(git, checkout, kept, kept.followed)
        self._where = f" in {kept.path}" if kept.path else ""
        self._refs: dict[str, RefUpdate] = {}
        self._landed: dict[str, str] = {}

    def add_update(self) -> None:
        """Plan the branches and tags, then HEAD and the index, and then side branches for whatever cannot follow."""
        kept, plan = self._kept, self._plan
        blocked = self._plan_refs()
        why_not = self._why_head_stays(blocked)
        old, new = self._state.ids.get("HEAD"), self._id(kept.last)
        is_moving = kept.heads[0] != kept.heads[1] or self._id(kept.stand_in or kept.head) != new
        if why_not and self._state.head in self._refs:  # the checked-out branch may only move with the index
            blocked[self._refs.pop(self._state.head).ref] = why_not
        for ref in sorted(self._refs, key=lambda ref: (ref != kept.heads[1], ref)):
            self._land(kept.targets[ref], short_name(ref))
        index: list[Edit] = []
        if not why_not and (is_moving or self._state.head in self._refs):
            self._refs["HEAD"] = RefUpdate(kept.path, "HEAD", self._state.head, self._id(kept.heads[1]))
            self._land(kept.last, "HEAD")
            index = self._plan_index(old, new) if old != new else []
        elif is_moving and kept.heads[1] not in blocked:
            blocked["HEAD"] = why_not
        self._plan_side_branches(blocked)
        self._add_remarks(has_followed=not why_not)
        if self._refs:
            plan.updates.append(GitUpdate(kept.path, tuple(self._refs.values()), tuple(index), self._landed))
            tips = [*(str(each.new) for each in self._refs.values() if each.ref != "HEAD"), *filter(None, [new])]
            plan.deliveries.append(partial(send_objects, self._git, self._checkout, kept, self._ids, tips))

    def _id(self, id_: str | None) -> str | None:
        """Return the id with which a commit lands."""
        return self._ids.get(id_, id_) if id_ else None

    def _land(self, tip: str | None, name: str) -> None:
        """Record that the commits up to the tip land on this name, unless they land on another already."""
        self._landed = {commit.id: name for commit in self._kept.leading_to([tip or ""])} | self._landed

    def _plan_refs(self) -> dict[str, str]:
        """Plan the branches and tags that can follow, and return why each of the others cannot."""
        kept, state, blocked = self._kept, self._state, {}
        names = [short_name(ref) for ref in kept.refs]
        answers = self._checkout.lines("cat-file", "--batch-check", given=names) if names else []
        taken = {name for name, answer in zip(names, answers, strict=True) if not answer.endswith(" missing")}
        for ref, (first, last) in kept.refs.items():
            now, old, new = state.ids.get(ref), self._id(first), str(self._id(last))
            if now == new:
                self._land(kept.targets[ref], short_name(ref))
            elif reason := self._why_blocked(ref, old, new, taken):
                blocked[ref] = reason
            else:
                self._refs[ref] = RefUpdate(kept.path, ref, old, new)
                taken.add(short_name(ref))
        return blocked

    def _why_blocked(self, ref: str, old: str | None, new: str, taken: set[str]) -> str:
        state, target = self._state, self._kept.targets[ref]
        if len(self._refs) >= _MAX_REFS:
            return f"at most {_MAX_REFS:,} branches and tags land"
        if state.ids.get(ref) != old:
            return "it changed in the repository meanwhile"
        if state.is_in_use(ref):
            return "another worktree or a rebase is using it"
        if old and (ref.startswith("refs/tags/") or not self._git.descends(new, old)):
            return "that would rewrite it"
        if self._kept.refs[ref][1] != target and self._id(target) != target:
            return "its commit lands under another id"
        return "" if old or not self._shadows(ref, taken) else "its name clashes with an existing one"

    def _shadows(self, ref: str, taken: set[str]) -> bool:
        """Tell whether a new reference would change what a name means, now or once git writes its usual ones."""
        name, others = short_name(ref), (*self._state.ids, *self._refs)
        remotes = [key.split(".")[1] for key, _ in self._checkout.config if re.fullmatch(r"remote\..*\.url", key)]
        if name.partition("/")[0] in ("refs", "heads", "tags", "remotes", "stash", *remotes) or name in taken:
            return True
        is_nested = any(is_within(other, ref) or is_within(ref, other) for other in others)
        return is_nested or bool(re.fullmatch(r"[A-Z_]+_HEAD|[0-9a-fA-F]{40,64}", name))

    def _why_head_stays(self, blocked: Mapping[str, str]) -> str:
        kept, state = self._kept, self._state
        (first, last), commit = kept.heads, self._id(kept.last)
        if state.operation:
            return f"{state.operation} is under way in the repository"
        if (state.head, state.ids.get("HEAD")) != (self._id(first), kept.head):
            return "HEAD moved in the repository meanwhile"
        if self._checkout.git("ls-files", "--unmerged"):
            return "the repository's index has unresolved conflicts"
        if not commit:
            return "the command left HEAD without a commit"
        if last != kept.last:  # it names a branch
            reached = self._refs[last].new if last in self._refs else state.ids.get(last)
            if not last.startswith("refs/heads/") or reached != commit:
                return blocked.get(last, "its branch is not where the command left it")
            if last != first and state.is_in_use(last):
                return "another worktree has its branch checked out"
        is_detached = kept.head and not first.startswith("refs/")
        if is_detached and not self._git.descends(commit, str(kept.head)):
            holders = self._checkout.lines("for-each-ref", "--count=1", f"--contains={kept.head}")
            return "" if holders else "no branch holds the commit that you are on"
        return ""

    def _plan_side_branches(self, blocked: Mapping[str, str]) -> None:
        """Give the new commits of each reference that cannot follow a branch of their own, and say so."""
        kept, notes, made = self._kept, [], 0
        for ref in sorted(blocked, key=lambda ref: (ref not in (kept.heads[1], "HEAD"), ref)):
            tip = kept.last if ref == "HEAD" else kept.targets[ref]
            verb = "does not move" if ref == "HEAD" or ref in self._state.ids else "is not made"
            note = f"{short_name(ref)}{self._where} {verb}, since {blocked[ref]}"
            is_new = any(commit.id not in self._landed for commit in kept.leading_to([tip or ""]))
            if is_new and made < _MAX_REFS:
                made += 1
                name = self._side_branch(made, str(self._id(tip)))
                self._land(tip, name)
                note += f"; the commits land as {name}"
            notes.append(note)
        self._plan.notes += (
            notes if len(notes) <= _SHOWN else [*notes[:_SHOWN], f"so it is with {len(notes) - _SHOWN} more"]
        )

    def _side_branch(self, number: int, tip: str) -> str:
        """Plan a branch for the tip under the first free name from this number on, and return that name."""
        is_folder_taken = "refs/heads/sandboxrun" in (*self._state.ids, *self._refs)
        stem = f"sandboxrun{'-' if is_folder_taken else '/'}{self._run.id}"
        for each in count(number):
            name = f"{stem}-{each}" if each > 1 else stem
            ref = f"refs/heads/{name}"
            old = self._state.ids.get(ref)  # an earlier landing of a live run may have made it
            is_free = ref not in self._refs and ref != self._state.head and not self._state.is_in_use(ref)
            if is_free and (not old or self._git.descends(tip, old)):
                break
        if old != tip:
            self._refs[ref] = RefUpdate(self._kept.path, ref, old, tip)
        return name

    def _plan_index(self, old: str | None, new: str | None) -> list[Edit]:
        edits = between(self._git, old, new)
        planned, staying = index_edits(self._git, self._checkout, edits)
        dirty = self._checkout.dirty([edit.path for edit in edits]) if edits else {}
        if taken := [e.path for e in edits if e.path in dirty and e.path not in staying and self._built_on_users(e)]:
            self._plan.notes.append(f"the commits{self._where} took in your uncommitted work in {_listed(taken)}")
        if staying:
            self._plan.notes.append(f"your staged version stays in the index{self._where} for {_listed(staying)}")
        return planned

    def _built_on_users(self, edit: Edit) -> bool:
        """Tell whether the command started from the user's uncommitted version of a file.

        Only then can the command's commit include the user's work on that file.
        """
        path = join(self._kept.path, edit.path)
        if path in self._own_paths:
            return False
        if edit.old_mode == ABSENT or not os.path.isfile(base := f"{self._run.bases}/{path}"):
            return True
        return read_or_empty(base) != checked_out(self._checkout, edit.old_id, edit.path)

    def _add_remarks(self, *, has_followed: bool) -> None:
        kept, plan = self._kept, self._plan
        is_amended = kept.heads[0] == kept.heads[1] and kept.last in self._landed
        if not (kept.descends or has_followed or is_amended):
            plan.findings.append(not_descending(kept.path))
        if kept.deleted:
            plan.notes.append(f"nothing is deleted{self._where}, so you keep {_listed(map(short_name, kept.deleted))}")
        if dict(self._checkout.config).get("commit.gpgsign", "false").lower() in ("true", "yes", "on", "1"):
            plan.notes += self._signing_notes()

    def _signing_notes(self) -> Iterator[str]:
        """Give one command for each stack of branches, since signing gives every commit in it a new id."""
        kept, git = self._kept, ["git", *(["-C", self._kept.path] if self._kept.path else [])]
        landed = [commit for commit in kept.commits if commit.id in self._landed]
        parents, tips = {parent for commit in landed for parent in commit.parents}, set(kept.targets.values())
        head = str(self._refs["HEAD"].new if "HEAD" in self._refs else self._state.head)
        for tip in (commit for commit in landed if commit.id not in parents):
            stack, name = kept.leading_to([tip.id]), self._landed[tip.id]
            base = self._id(next(iter(kept.parents_of(stack[0])), None)) or "--root"
            stacked = ["--update-refs"] if any(commit.id in tips for commit in stack[:-1]) else []
            options = ["--autostash", "--rebase-merges", "--force-rebase", *stacked, "--gpg-sign", base]
            commands = [[*git, "rebase", *options, *([] if name == "HEAD" else [name])]]
            commands += [] if name in ("HEAD", short_name(head)) else [[*git, "checkout", short_name(head)]]
            yield f"the commits on {name} are unsigned; to sign them: {' && '.join(map(shlex.join, commands))}"


def _listed(names: Iterable[str]) -> str:
    every = list(names)
    return ", ".join(every[:_SHOWN]) + (f" and {len(every) - _SHOWN:,} more" if len(every) > _SHOWN else "")
