"""Coping with text as editors save it: byte order marks, Unicode normalization and pasted characters."""

import codecs
import re
lazy import unicodedata

CURLY_QUOTES = "\u201c\u201d\u201e\u2018\u2019"
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_TYPOS = (
    ("```", "remove the Markdown fence"),
    ("\xa0", "replace the no-break space with a plain one"),
    ("\t", "indent with spaces, not tabs"),
    *((mark, "replace the curly quotes with straight ones") for mark in CURLY_QUOTES),
)


def encoding_of(data: bytes) -> str:
    return next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), "utf-8-sig")


def plain_json(text: str) -> str:
    """Take the comments and the trailing commas out of JSON, as the settings files of many tools have them."""
    for extra in (r"//[^\n]*|/\*(?s:.*?)(?:\*/|\z)", r",(?=\s*[]}])"):
        text = re.sub(rf'("(?:[^"\\]|\\.)*"?)|{extra}', lambda match: match[1] or " ", text)
    return text


def nfc(text: str) -> str:
    """Normalize to NFC, in which a letter and its accent are one character, as typed. macOS often stores two."""
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", text)


def typo_hint(line: str, *, takes_tabs: bool = False) -> str | None:
    """Return advice on a character that pasting or an editor left in a line that does not parse, if there is one."""
    return next((fix for mark, fix in _TYPOS if mark in line and not (takes_tabs and mark == "\t")), None)
