"""The standing of one path: forbidden, discarded, held or free."""

from typing import Literal

from msgspec import Struct

from sandboxrun.judge.facts import Facts
from sandboxrun.judge.findings import Finding
from sandboxrun.policy import builtin
from sandboxrun.policy.patterns import Rule, is_within
from sandboxrun.policy.rules import SECRET, Rules

Discard = Literal["git", "litter", "listed", "ignored"]


class Standing(Struct, frozen=True, gc=False):
    """What a path is, and what a folder passes on to all in it."""

    hidden: Rule | None = None
    discard: Discard | None = None
    held_at: str | None = None  # the outermost path above or here that the host runs
    wanted: bool = False  # it would be discarded, but write.allow or a person has named it


_PLAIN = Standing()


class Paths:
    def __init__(self, rules: Rules, facts: Facts, virtualenvs: frozenset[str] = frozenset()) -> None:
        self.rules = rules
        self.facts = facts
        self._virtualenvs = facts.virtualenvs | virtualenvs
        self._folders = {"": _PLAIN}
        self._has_patterns = bool(rules.hide.rules or rules.discard.rules or rules.droppings.rules)
        self._singled_out = {*rules.allow[0].literals, *facts.fetched, *facts.ignored, *facts.hidden, *facts.host_runs}

    def standing(self, path: str, is_dir: bool) -> Standing:
        if is_dir and path in self._folders:
            return self._folders[path]
        parent, _, name = path.rpartition("/")
        above = self._folders.get(parent) or self.standing(parent, True)
        is_unlisted = above is _PLAIN and not (is_dir or self._has_patterns or path in self._singled_out)
        if is_unlisted and not builtin.is_special_name(name):
            return _PLAIN  # most files, and no rule below could say anything else of them
        wanted = above.wanted or path in self.facts.fetched or self._is_named_output(path, is_dir)
        discard = self._discard(path, name, is_dir, above, wanted)
        standing = Standing(
            self._hidden(path, is_dir, above, discard), discard, above.held_at or self._held_at(path, name), wanted
        )
        if is_dir:
            self._folders[path] = _PLAIN if standing == _PLAIN else standing
        return standing

    def _is_named_output(self, path: str, is_dir: bool) -> bool:
        return self.rules.names_exactly(path) and (
            path in self.facts.ignored or bool(self.rules.discard.match(path, is_dir))
        )

    def _discard(self, path: str, name: str, is_dir: bool, above: Standing, wanted: bool) -> Discard | None:
        if above.discard == "git" or builtin.is_git(name):
            return "git"
        discard: Discard | None = None
        is_cache = name in builtin.LITTER or (is_dir and path in self._virtualenvs)
        if above.discard == "litter" or is_cache or self.rules.droppings.match(path, is_dir):
            discard = "litter"
        elif not wanted and self.rules.discard.match(path, is_dir):
            discard = "listed"
        elif self.rules.discards_ignored and not wanted and path in self.facts.ignored:
            discard = "ignored"
        if discard and (self.rules.names_exactly(path) or (not is_dir and path in self.facts.tracked)):
            return None
        return discard

    def _hidden(self, path: str, is_dir: bool, above: Standing, discard: Discard | None) -> Rule | None:
        rule = self.rules.hides(path, is_dir) or above.hidden or (SECRET if path in self.facts.hidden else None)
        is_exempt = discard and (above.discard or path in self._virtualenvs)  # packages ship such files
        return None if rule is SECRET and is_exempt else rule

    def _held_at(self, path: str, name: str) -> str | None:
        name = name.lower()
        if name in builtin.HELD or path in self.facts.host_runs:
            return path
        if name in ("workflows", "actions") and "/".join(path.lower().split("/")[-2:]) in builtin.HELD:
            return path
        return None

    def forbidden(self, path: str, is_dir: bool, standing: Standing) -> Finding | None:
        """A refusal that neither an allowlist nor a discard rule lifts."""
        if rule := standing.hidden:
            message = "a hidden path: it may hold secrets" if rule is SECRET else f"hidden by '{rule.pattern}'"
            return Finding(rule.key, "refuse", message, path, rule.source)
        if rule := self.rules.deny.match(path, is_dir):
            return Finding(rule.key, "refuse", f"denied by '{rule.pattern}'", path, rule.source)
        if path in self.facts.policy_files:
            return Finding("builtin.policy", "refuse", "the policy that this run is under", path)
        return None

    def not_allowed(self, path: str, is_dir: bool) -> Finding | None:
        if not (allow := self.rules.not_allowing(path, is_dir)):
            return None
        advice = f"; write '{path}/' there if it is a folder" if is_dir and path in allow.literals else ""
        return Finding("write.allow", "refuse", f"not in write.allow{advice}", path, allow.source)

    def held(self, path: str, is_link: bool, standing: Standing) -> Finding | None:
        """For a path that is no folder. A link could stand in for one."""
        if rule := self.rules.review.match(path, is_link):
            return Finding(rule.key, "hold", f"waits for review by '{rule.pattern}'", path, rule.source)
        held_at = standing.held_at or (path if is_link and self._leads_to_held(path) else None)
        if held_at and not self.rules.allow[0].spells_out(path, held_at):
            message = "the host or CI runs this unasked; name it in write.allow to let it land"
            return Finding("builtin.held", "hold", message, path)
        return None

    def _leads_to_held(self, path: str) -> bool:
        is_parent = path.rpartition("/")[2].lower() in builtin.HELD_PARENTS
        return is_parent or any(is_within(held, path) for held in self.facts.host_runs)
