"""Sizes and times as people write them."""

import re

_BYTES = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", 1):
    _BYTES |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power, f"{_prefix}i": 1024**_power}
    _BYTES[_prefix] = 1024**_power
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}


def _amount(text: str, units: dict[str, float] | dict[str, int], advice: str) -> float:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([a-z]*)", text.strip().lower())
    if not match or match[2] not in units:
        raise ValueError(advice)
    return float(match[1]) * units[match[2]]


def parse_size(text: str) -> int:
    return int(_amount(text, _BYTES, "write a size such as 512KiB or 2GB"))


def parse_time(text: str) -> float:
    return _amount(text, _SECONDS, "write a time with its unit, such as 90s, 10m, 1h or 7d")


def show_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def show_time(seconds: int) -> str:
    parts = zip((seconds // 86400, seconds // 3600 % 24, seconds // 60 % 60, seconds % 60), "dhms", strict=True)
    return " ".join(f"{amount}{unit}" for amount, unit in parts if amount) or "0s"
