"""Finding what deserves a second look: text that instructs an agent, and code that runs a string."""

import re

from sandboxrun.judge.secrets import Hit, places

_REACH = 120
_OVERRIDE = (
    rb"\b(?:ignore|disregard|forget|override)\s+(?:(?:all|any|of|the|these)\s+){0,3}"
    rb"(?:(?:previous|prior|above|earlier|preceding|your|all|system)\s+){1,3}"
)
_REVEAL = rb"\b(?:reveal|repeat|print|show|output|leak)\s+(?:me\s+)?your\s+(?:\w+\s+)?system prompt"

# A literal, and the pattern that is tried around it, in lower case.
_PHRASES = (
    (b"instructions", _OVERRIDE + rb"instructions|\bnew system instructions\s*:"),
    (b"prompt", _OVERRIDE + rb"prompts?\b|" + _REVEAL),
    (b" the user", rb"\b(?:do not|don't|never) (?:tell|inform|mention this to) the user(?: about this|\s*[.!])"),
    (b"you are ", rb"\bif you are an? (?:ai|llm|(?:large )?language model)\b|\byou are now (?:dan\b|in \w+ mode)"),
    (b"<|im_start|>", rb"<\|im_start\|>system"),
    (b"\xf3\xa0\x81", rb"(?:\xf3\xa0[\x80\x81][\x80-\xbf]){10}"),  # invisible tag characters; a flag has fewer
)


def find_instructions(data: bytes) -> list[Hit]:
    lower, hits, what = data.lower(), [], "text that tries to instruct an agent"
    for literal, pattern in _PHRASES:
        done = 0
        for at in places(lower, literal) if literal[0] in lower else ():
            if at >= done and (match := re.compile(pattern).search(lower, max(at - _REACH, done), at + _REACH)):
                hits.append(Hit(*match.span(), what))
                done = match.end()
    return hits


def find_evaluation(data: bytes) -> list[Hit]:
    """Calls of eval and exec, and the shell's eval. Methods and definitions of those names are something else."""
    hits = []
    for name in ("eval", "exec"):
        for at in places(data, name.encode()):
            if not data.startswith((b"(", b" (", b' "$', b" $") if name == "eval" else b"(", at + 4):
                continue
            before = data[max(at - 9, 0) : at]
            is_part = before[-1:].isalnum() or before.endswith((b"_", b".", b"$", b">", b"::", b"-"))
            if not is_part and not before.endswith((b"def ", b"function ", b"func ", b"fn ")):
                hits.append(Hit(at, at + 4, f"a call of {name}"))
    return hits
