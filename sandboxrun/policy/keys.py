"""The kinds of policy key. Each kind says how the values of several layers combine into one.

The first layer alone grants anything. Later layers can only narrow what it grants.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct


class Rule[T](Struct, frozen=True):
    """One value or list item of a policy, with the place where it was written."""

    key: str  # the policy key, or builtin.NAME
    value: T
    source: str | None = None  # the file and the line


class Limit(Rule[float], frozen=True):
    text: str = ""  # the value as it was written


class RuleList[T](Struct, frozen=True):
    """The list that one layer gives for a key."""

    rules: tuple[Rule[T], ...]
    source: str | None = None

    @property
    def values(self) -> tuple[T, ...]:
        return tuple(rule.value for rule in self.rules)


class Layer(Struct, frozen=True):
    """One policy file, or one profile in a file."""

    path: str
    name: str
    values: dict[str, Any]  # nested as in the file
    lines: dict[str, int]  # by dotted key, such as `write.allow` or `write.allow[0]`

    def source(self, key: str) -> str:
        return f"{self.name}:{self.lines[key]}" if key in self.lines else self.name


class _Written(Struct, frozen=True):
    """What one layer says about one key. The value is None if the layer leaves the key out."""

    key: str
    value: Any
    layer: Layer

    def rule(self) -> Rule[Any]:
        return Rule(self.key, self.value, self.layer.source(self.key))

    def rules(self) -> tuple[Rule[Any], ...]:
        items = enumerate(self.value or ())
        return tuple(Rule(self.key, item, self.layer.source(f"{self.key}[{number}]")) for number, item in items)


class Section:
    """A group of keys, such as `write`. Reading one of its attributes combines the layers' values for that key."""

    def __init__(self, layers: Sequence[Layer], prefix: str = "", values: Sequence[dict[str, Any]] = ()) -> None:
        self.layers, self.prefix = tuple(layers), prefix
        self.values = values or [layer.values for layer in layers]  # each layer's part of this section

    @classmethod
    def declared_keys(cls) -> dict[str, Key[Any]]:
        members = (member for base in reversed(cls.__mro__) for member in vars(base).values())
        return {member.name: member for member in members if isinstance(member, Key)}

    def ineffective(self) -> Iterator[Rule[Any]]:
        """Yield each value of the last layer that has no effect, because it would widen what the others permit."""
        for key in self.declared_keys().values():
            if (written := key.written(self))[-1].value is not None:
                yield from key.ineffective(written)


class Key[Resolved]:
    """The declaration of a key. `kind` is its type in a file, and `Resolved` is its type in the combined policy."""

    def __init__(self, kind: Any, *, is_required: bool = False) -> None:
        self.kind, self.is_required = kind, is_required

    def __set_name__(self, owner: type, attribute: str) -> None:
        self.attribute, self.name = attribute, attribute.removesuffix("_")

    def __get__(self, section: Section, owner: type) -> Resolved:
        value = section.__dict__[self.attribute] = self.combine(self.written(section))
        return value

    def written(self, section: Section) -> list[_Written]:
        pairs = zip(section.values, section.layers, strict=True)
        return [_Written(section.prefix + self.name, values.get(self.name), layer) for values, layer in pairs]

    def combine(self, written: list[_Written]) -> Resolved:
        raise NotImplementedError

    def ineffective(self, written: list[_Written]) -> Iterable[Rule[Any]]:
        return ()


class Group[S: Section](Key[S]):
    """A key that holds further keys."""

    def __init__(self, kind: type[S]) -> None:
        super().__init__(kind)

    def combine(self, written: list[_Written]) -> S:
        layers, values = [each.layer for each in written], [each.value or {} for each in written]
        section: S = self.kind(layers, f"{written[0].key}.", values)
        return section

    def ineffective(self, written: list[_Written]) -> Iterable[Rule[Any]]:
        return self.combine(written).ineffective()


class FirstGiven[T](Key[T | None]):
    """A value that comes from the first layer that gives one."""

    def combine(self, written: list[_Written]) -> T | None:
        return next((each.value for each in written if each.value is not None), None)


class EveryGiven[T](Key[tuple[Rule[T], ...]]):
    """A condition that each layer may give. All that are given must hold."""

    def combine(self, written: list[_Written]) -> tuple[Rule[T], ...]:
        return tuple(each.rule() for each in written if each.value is not None)


class Concatenated[T](Key[tuple[Rule[T], ...]]):
    """A list to which every layer adds its items."""

    def __init__(self, item: Any) -> None:
        super().__init__(tuple[item, ...])

    def combine(self, written: list[_Written]) -> tuple[Rule[T], ...]:
        return tuple(rule for each in written for rule in each.rules())


class FirstLayerList[T](Concatenated[T]):
    """A list that only the first layer can give."""

    def combine(self, written: list[_Written]) -> tuple[Rule[T], ...]:
        return written[0].rules()

    def ineffective(self, written: list[_Written]) -> Iterable[Rule[Any]]:
        return (rule for rule in written[-1].rules() if rule.value not in (written[0].value or ()))


class Intersected[T](FirstLayerList[T]):
    """A list that the first layer gives. A later layer that has the key keeps only the items that it repeats."""

    def combine(self, written: list[_Written]) -> tuple[Rule[T], ...]:
        later = [each.value for each in written[1:] if each.value is not None]
        return tuple(rule for rule in written[0].rules() if all(rule.value in items for items in later))


class FirstLayerMapping(Key[dict[str, Rule[str]]]):
    """A mapping that only the first layer can give."""

    def combine(self, written: list[_Written]) -> dict[str, Rule[str]]:
        key, layer = written[0].key, written[0].layer
        texts = written[0].value or {}
        return {name: Rule(key, text, layer.source(f"{key}.{name}")) for name, text in texts.items()}

    def ineffective(self, written: list[_Written]) -> Iterable[Rule[Any]]:
        granted, asked = written[0].value or {}, self.combine(written[-1:])
        return (Rule(rule.key, name, rule.source) for name, rule in asked.items() if granted.get(name) != rule.value)


class Allowlists[T](Key[tuple[RuleList[T], ...]]):
    """A list of patterns. Each layer that has one must permit a thing, and a first layer without one permits nothing.

    `overlap` tells whether a later layer's pattern can match anything that one of the first layer's matches.
    """

    def __init__(self, item: Any, overlap: Callable[[T, T], bool]) -> None:
        super().__init__(tuple[item, ...])
        self._overlap = overlap

    def combine(self, written: list[_Written]) -> tuple[RuleList[T], ...]:
        lists = (written[0], *(each for each in written[1:] if each.value is not None))
        return tuple(RuleList(each.rules(), each.rule().source) for each in lists)

    def ineffective(self, written: list[_Written]) -> Iterable[Rule[Any]]:
        granted = written[0].value or ()
        return (rule for rule in written[-1].rules() if not any(self._overlap(rule.value, one) for one in granted))


class Strictest[T](Key[Rule[T]]):
    """A choice that the first layer makes. A later layer can only move it towards the end of `order`."""

    def __init__(self, *order: T, default: T, kind: Any = None) -> None:
        super().__init__(kind or Literal[order])
        self._order, self._default = order, default

    def combine(self, written: list[_Written]) -> Rule[T]:
        first = Rule(written[0].key, self._default) if written[0].value in (None, "") else written[0].rule()
        choices = (first, *(each.rule() for each in written[1:]))
        return max(choices, key=lambda rule: self._order.index(rule.value) if rule.value in self._order else -1)

    def ineffective(self, written: list[_Written]) -> Iterable[Rule[Any]]:
        return [written[-1].rule()] if written[-1].value != self.combine(written).value else []


class Lowest(Key[Limit | None]):
    """A limit, of which the lowest wins. `default` stands in for the first layer's, so no later layer can raise it."""

    def __init__(self, kind: Any, parse: Callable[[Any], float] = float, default: object = None) -> None:
        super().__init__(kind)
        self._parse, self._default = parse, default

    def combine(self, written: list[_Written]) -> Limit | None:
        rules = [each.rule() for each in written if each.value is not None]
        if written[0].value is None and self._default is not None:
            rules.append(Rule(written[0].key, self._default))
        limits = (Limit(rule.key, self._parse(rule.value), rule.source, str(rule.value)) for rule in rules)
        return min(limits, key=lambda limit: limit.value, default=None)

    def ineffective(self, written: list[_Written]) -> Iterable[Rule[Any]]:
        limit = self.combine(written)
        return [written[-1].rule()] if limit and self._parse(written[-1].value) > limit.value else []
