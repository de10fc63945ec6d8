"""How the rules classify one path, and the findings on paths that were touched but left unchanged."""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.fs.paths import is_within, name_of, parent_of, relative_to
from sandboxrun.judge import builtin
from sandboxrun.judge.changes import Entry, Touch
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.rules import BUILTIN_HIDDEN, Rules
from sandboxrun.policy.keys import Rule

type _Discard = Literal["git", "litter", "installed", "listed", "ignored", "hidden"]


class Facts(Struct, frozen=True):
    """What the judge needs to know about the repository, since it reads no files itself."""

    root: str = "/repository"  # its absolute path, for resolving absolute links
    lookup: Callable[[str], Entry | None] = lambda _: None
    hidden: Collection[str] = frozenset()  # hidden for their name or content, or as a link to a secret
    harmless: Collection[str] = frozenset()  # shown in spite of their names
    masked: Collection[str] = frozenset()  # shown with placeholders
    virtualenvs: frozenset[str] = frozenset()
    ignored: Collection[str] = frozenset()
    tracked: Container[str] = frozenset()
    host_runs: frozenset[str] = frozenset()  # what the host runs, such as core.hooksPath or a linked .claude
    fetched: frozenset[str] = frozenset()  # discarded paths that a person has asked for
    left_out: frozenset[str] = frozenset()  # folders that are discarded whole
    policy_files: frozenset[str] = frozenset()


class PathStatus(Struct, frozen=True, gc=False):
    """How the rules classify a path. A folder's content inherits its status."""

    hidden: Rule[str] | None = None
    discard: _Discard | None = None
    held_at: str | None = None  # the outermost path above or here that the host runs
    wanted: bool = False  # it would be discarded, but write.allow or a person has named it
    virtualenv: str | None = None  # the virtualenv that it lies in, unless it is in a cache there


_PLAIN = PathStatus()


class PathJudge:
    def __init__(self, rules: Rules, facts: Facts, virtualenvs: frozenset[str] = frozenset()) -> None:
        self.rules = rules
        self.facts = facts
        self._virtualenvs = facts.virtualenvs | virtualenvs
        self._folders = {"": _PLAIN}
        self._has_patterns = bool(rules.hide.rules or rules.discard.rules or rules.agent_litter.rules)
        self._listed_paths = {*rules.allow[0].literals, *facts.fetched, *facts.ignored, *facts.hidden, *facts.host_runs}

    def status(self, path: str, is_dir: bool) -> PathStatus:
        if is_dir and path in self._folders:
            return self._folders[path]
        parent, _, name = path.rpartition("/")
        above = self._folders.get(parent) or self.status(parent, True)
        is_unlisted = above is _PLAIN and not (is_dir or self._has_patterns or path in self._listed_paths)
        is_unlisted = is_unlisted and parent not in self.facts.harmless
        if is_unlisted and not builtin.is_special_name(name) and not self.rules.is_secret_name(name):
            return _PLAIN  # a shortcut for most files, which none of the rules below can match
        wanted = above.wanted or path in self.facts.fetched
        if not wanted and self.rules.names_exactly(path):
            wanted = path in self.facts.ignored or bool(self.rules.discard.match(path, is_dir))
        virtualenv = None if name in builtin.LITTER else above.virtualenv
        if is_dir and path in self._virtualenvs and (above.virtualenv or above.discard != "litter"):
            virtualenv = path
        discard = self._discard(path, is_dir, above, wanted, virtualenv)
        held_at = above.held_at or (path if self._is_held(path, name.lower()) else None)
        hidden = self._hidden(path, is_dir, above, discard)
        if hidden is BUILTIN_HIDDEN and self.rules.discards_hidden and discard != "git" and not wanted:
            discard = "hidden"
        status = PathStatus(hidden, discard, held_at, wanted, virtualenv)
        if is_dir:
            self._folders[path] = _PLAIN if status == _PLAIN else status
        return status

    def _discard(
        self, path: str, is_dir: bool, above: PathStatus, wanted: bool, virtualenv: str | None
    ) -> _Discard | None:
        name = name_of(path)
        if above.discard == "git" or builtin.is_git(name):
            return "git"
        discard: _Discard | None = None
        part = builtin.virtualenv_part(relative_to(path, virtualenv)) if virtualenv else None
        is_cache = name in builtin.LITTER or (above.discard == "litter" and not virtualenv)
        if is_cache or path == virtualenv or part == "litter" or self.rules.agent_litter.match(path, is_dir):
            discard = "litter"
        elif part and not wanted:
            discard = part
        elif not wanted and (self._is_left_out(path) or self.rules.discard.match(path, is_dir)):
            discard = "listed"
        elif self.rules.discards_ignored and not wanted and path in self.facts.ignored:
            discard = "ignored"
        if discard and (self.rules.names_exactly(path) or (not is_dir and path in self.facts.tracked)):
            return None
        return discard

    def _is_left_out(self, path: str) -> bool:
        return any(is_within(path, folder) for folder in self.facts.left_out)

    def _hidden(self, path: str, is_dir: bool, above: PathStatus, discard: _Discard | None) -> Rule[str] | None:
        rule = self.rules.hides(path, is_dir) or above.hidden
        if not rule and (path in self.facts.hidden or parent_of(path) in self.facts.harmless):
            rule = BUILTIN_HIDDEN
        is_inside = above.discard not in (None, "hidden") or path in self._virtualenvs  # packages ship such files
        is_exempt = (discard and is_inside) or (path in self.facts.harmless and path not in self.facts.hidden)
        return None if rule is BUILTIN_HIDDEN and is_exempt else rule

    def _is_held(self, path: str, name: str) -> bool:
        if builtin.is_held_name(name) or path in self.facts.host_runs:
            return True
        return "/".join(path.lower().split("/")[-2:]) in builtin.HELD

    def forbidden(self, path: str, is_dir: bool, status: PathStatus) -> Finding | None:
        """Return a refusal that neither an allowlist nor a discard rule can lift, if there is one."""
        if (rule := status.hidden) and status.discard != "hidden":
            message = "a hidden path: it may hold secrets" if rule is BUILTIN_HIDDEN else f"hidden by '{rule.value}'"
            return Finding(rule.key, "refuse", message, path, rule.source)
        if rule := self.rules.deny.match(path, is_dir):
            return Finding(rule.key, "refuse", f"denied by '{rule.value}'", path, rule.source)
        if path in self.facts.policy_files:
            return Finding("builtin.policy", "refuse", "the policy that this run is under", path)
        return None

    def not_allowed(self, path: str, is_dir: bool) -> Finding | None:
        if not (allow := self.rules.not_allowing(path, is_dir)):
            return None
        advice = f"; write '{path}/' there if it is a folder" if is_dir and path in allow.literals else ""
        return Finding("write.allow", "refuse", f"not in write.allow{advice}", path, allow.source)

    def held(self, path: str, is_link: bool, status: PathStatus) -> Finding | None:
        """Return the finding that holds a file or a link for review. A link is also matched as a folder."""
        if rule := self.rules.review.match(path, is_link):
            return Finding(rule.key, "hold", f"waits for review by '{rule.value}'", path, rule.source)
        held_at = status.held_at
        if is_link and not held_at:
            is_parent = name_of(path).lower() in builtin.HELD_PARENTS
            if is_parent or any(is_within(held, path) for held in self.facts.host_runs):
                held_at = path
        if held_at and not self.rules.allow[0].spells_out(path, held_at):
            message = "the host or CI runs this unasked; name it in write.allow to let it land"
            return Finding("builtin.held", "hold", message, path)
        return None


def judge_touches(paths: PathJudge, touches: Iterable[Touch], every: Mapping[str, Touch]) -> Iterator[Finding]:
    """Yield the findings on these touches. `every` has all of the run's touches by path, for following renames."""
    for touch in touches:
        if (finding := _touch_finding(paths, touch)) and not _is_atomic_save(paths, touch, every):
            yield finding


def _touch_finding(paths: PathJudge, touch: Touch) -> Finding | None:
    status = paths.status(touch.path, touch.is_dir)
    if finding := paths.forbidden(touch.path, touch.is_dir, status):
        return finding
    if status.discard or (touch.is_dir and touch.is_new and paths.rules.may_be_parent(touch.path)):
        return None
    finding = paths.not_allowed(touch.path, touch.is_dir)
    return replace(finding, action="warn") if finding and not paths.rules.refuses_undone else finding


def _is_atomic_save(paths: PathJudge, touch: Touch, touches: Mapping[str, Touch]) -> bool:
    """Tell whether this was a temporary file, or in a temporary folder, that was renamed onto a permitted path."""
    folder = touch
    while folder.moved_to is None and (above := touches.get(parent_of(folder.path))) and above.is_new:
        folder = above
    touch, seen = folder, set()
    while touch.is_new and touch.moved_to is not None and touch.path not in seen:
        seen.add(touch.path)
        if not touch.moved_to:
            return True  # it went to an unwatched folder, where the scan judges it
        touch = touches.get(touch.moved_to) or Touch(touch.moved_to, touch.is_dir)
        if not _touch_finding(paths, touch):
            return True
    return False
