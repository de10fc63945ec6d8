"""The policy's path rules, compiled once. What is masked and what is refused both come from here."""

from collections.abc import Callable, Iterable

from sandboxrun.policy import builtin
from sandboxrun.policy.layers import Policy
from sandboxrun.policy.patterns import Forbidding, Permitting, Rule, is_within

SECRET = Rule("builtin.hidden", "")


class Rules:
    def __init__(self, policy: Policy, is_folder: Callable[[str], bool], droppings: Iterable[str] = ()) -> None:
        """`is_folder` speaks of the repository before the run; `droppings` are the agent's own litter."""
        self.policy = policy
        self.allow = [
            Permitting(layer.rules("write.allow"), is_folder, layer.source("write.allow"))
            for layer in policy.permitting("write.allow")
        ]
        self._narrow = [allow for allow in self.allow if not allow.covers("")]
        self.hide = Forbidding(policy.forbidding("hide"))
        self.deny = Forbidding(policy.forbidding("write.deny"))
        self.review = Forbidding(policy.forbidding("write.review"))
        self.discard = Forbidding(policy.base.rules("write.discard"), mind_case=True)
        self.droppings = Forbidding((Rule("builtin.litter", pattern) for pattern in droppings), mind_case=True)
        self.revealed = Permitting(policy.granted("reveal"), is_folder).literals
        self.discards_ignored = policy.choice("write.ignored", strict="judge", default="discard") == "discard"
        self.refuses_undone = policy.choice("write.undone", strict="refuse", default="refuse") == "refuse"

    def is_revealed(self, path: str) -> bool:
        return any(is_within(path, revealed) for revealed in self.revealed)

    def hides(self, path: str, is_dir: bool) -> Rule | None:
        """By this path's own name or the `hide` list. What a folder's secret name hides is the caller's to inherit."""
        name = path.rpartition("/")[2]
        if rule := self.hide.match(path, is_dir or name == ".git"):
            return rule
        return SECRET if builtin.is_secret_name(name) and not self.is_revealed(path) else None

    def not_allowing(self, path: str, is_dir: bool) -> Permitting | None:
        """The first allowlist that leaves the path out."""
        for allow in self._narrow:
            if not allow.match(path, is_dir):
                return allow
        return None

    def may_be_parent(self, folder: str) -> bool:
        return all(allow.match(folder, True) or allow.leads_through(folder) for allow in self.allow)

    def names_exactly(self, path: str) -> bool:
        return path in self.allow[0].literals

    def restricts(self, folder: str) -> bool:
        """Whether this policy, beyond the built-in lists, forbids any write in the folder."""
        covered = all(allow.covers(folder) for allow in self._narrow)
        return not covered or self.deny.reaches(folder) or self.hide.reaches(folder)
