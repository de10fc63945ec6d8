"""A policy as a stack of layers, and what the stack as a whole says about each key."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from sandboxrun.policy.patterns import Rule
from sandboxrun.policy.schema import Settings


class Limit(Struct, frozen=True):
    key: str
    value: float
    text: str  # as it was written
    source: str | None


class Layer(Struct, frozen=True):
    path: str
    name: str
    settings: Settings
    lines: dict[str, int]

    def get(self, key: str) -> Any:
        value: Any = self.settings
        for name in key.split("."):
            value = getattr(value, "pass_" if name == "pass" else name)
        return value

    def source(self, key: str) -> str:
        return f"{self.name}:{self.lines[key]}" if key in self.lines else self.name

    def rules(self, key: str) -> list[Rule]:
        return [Rule(key, item, self.source(f"{key}[{n}]")) for n, item in enumerate(self.get(key) or ())]


class Policy(Struct, frozen=True):
    """The first layer alone grants. The others can only narrow."""

    layers: tuple[Layer, ...]

    @property
    def base(self) -> Layer:
        return self.layers[0]

    @property
    def secret_variables(self) -> set[str]:
        """Those that the policy itself names as holding a key or token."""
        sinks = (sink for layer in self.layers for sink in layer.settings.audit.sinks)
        keys = {credential.env for credential in self.base.settings.credentials or ()}
        return keys | {name for sink in sinks for name in sink.variables}

    def permitting(self, key: str) -> list[Layer]:
        """The layers whose lists must all permit a thing. The base is always one: with no list, it permits nothing."""
        return [self.base, *(layer for layer in self.layers[1:] if layer.get(key) is not None)]

    def granted(self, key: str) -> list[Rule]:
        """The base's items that no later layer leaves out of its own list."""
        narrower = [layer.get(key) for layer in self.permitting(key)[1:]]
        return [rule for rule in self.base.rules(key) if all(rule.pattern in items for items in narrower)]

    def forbidding(self, key: str) -> list[Rule]:
        return [rule for layer in self.layers for rule in layer.rules(key)]

    def choice(self, key: str, *, strict: str, default: str) -> str:
        """A later layer can pick the strict value, and no other."""
        if any(layer.get(key) == strict for layer in self.layers):
            return strict
        return str(self.base.get(key) or default)

    def lowest(self, key: str, parse: Callable[[Any], float] = float, default: Limit | None = None) -> Limit | None:
        """`default` stands in for the base's value, so that a later layer cannot raise it."""
        given = [(layer, layer.get(key)) for layer in self.layers if layer.get(key) is not None]
        limits = [Limit(key, parse(value), str(value), layer.source(key)) for layer, value in given]
        if default and self.base.get(key) is None:
            limits.append(default)
        return min(limits, key=lambda limit: limit.value, default=None)
