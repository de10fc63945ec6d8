"""The policy's path rules, compiled once. They decide both what is hidden and what is refused."""

from collections.abc import Callable, Iterable

from sandboxrun.fs.paths import is_within, name_of
from sandboxrun.policy.keys import Rule
from sandboxrun.policy.patterns import AllowPatterns, DenyPatterns
from sandboxrun.policy.schema import Policy

BUILTIN_HIDDEN = Rule("builtin.hidden", "")


class Rules:
    def __init__(
        self,
        policy: Policy,
        is_folder: Callable[[str], bool],
        is_secret_name: Callable[[str], bool],
        agent_litter: Iterable[str] = (),
    ) -> None:
        """`is_folder` describes the repository before the run. `agent_litter` are patterns from the agent's profile."""
        self.policy, self.is_secret_name = policy, is_secret_name
        self.allow = [AllowPatterns(allow.rules, is_folder, allow.source) for allow in policy.write.allow]
        self._narrow = [allow for allow in self.allow if not allow.covers("")]
        self.hide = DenyPatterns(policy.hide)
        self.deny = DenyPatterns(policy.write.deny)
        self.review = DenyPatterns(policy.write.review)
        self.discard = DenyPatterns(policy.write.discard, mind_case=True)
        self.agent_litter = DenyPatterns((Rule("builtin.litter", pattern) for pattern in agent_litter), mind_case=True)
        self.union = AllowPatterns(policy.write.union, is_folder)
        self.revealed = AllowPatterns(policy.reveal, is_folder).literals
        self.discards_ignored = policy.write.ignored.value == "discard"
        self.discards_hidden = policy.write.hidden.value == "discard"
        self.refuses_undone = policy.write.undone.value == "refuse"

    def is_revealed(self, path: str) -> bool:
        return any(is_within(path, revealed) for revealed in self.revealed)

    def hides(self, path: str, is_dir: bool) -> Rule[str] | None:
        """Return the rule that hides the path, by `hide` or its own name. The caller checks its parents' names."""
        name = name_of(path)
        if rule := self.hide.match(path, is_dir or name == ".git"):
            return rule
        return BUILTIN_HIDDEN if self.is_secret_name(name) and not self.is_revealed(path) else None

    def not_allowing(self, path: str, is_dir: bool) -> AllowPatterns | None:
        """Return the first allowlist that does not permit the path."""
        for allow in self._narrow:
            if not allow.match(path, is_dir):
                return allow
        return None

    def may_be_parent(self, folder: str) -> bool:
        return all(allow.match(folder, True) or allow.leads_through(folder) for allow in self.allow)

    def names_exactly(self, path: str) -> bool:
        return path in self.allow[0].literals

    def restricts(self, folder: str) -> bool:
        """Tell whether the policy, apart from the built-in lists, forbids any write in the folder."""
        covered = all(allow.covers(folder) for allow in self._narrow)
        return not covered or self.deny.reaches(folder) or self.hide.reaches(folder)
