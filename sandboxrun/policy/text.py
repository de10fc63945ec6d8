"""Text as editors save it."""

import codecs

CURLY_QUOTES = "\u201c\u201d\u201e\u2018\u2019"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SLIPS = (
    ("```", "remove the Markdown fence"),
    ("\xa0", "replace the no-break space with a plain one"),
    ("\t", "indent with spaces, not tabs"),
    *((mark, "replace the curly quotes with straight ones") for mark in CURLY_QUOTES),
)


def encoding_of(data: bytes) -> str:
    return next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")


def nfc(text: str) -> str:
    """With each accent and its letter as one character, as keyboards type them. macOS often stores two."""
    if text.isascii():
        return text
    import unicodedata

    return unicodedata.normalize("NFC", text)


def typo_hint(line: str, *, takes_tabs: bool = False) -> str | None:
    """The fix for what pasting or an editor left in a line that does not parse."""
    return next((fix for mark, fix in _SLIPS if mark in line and not (takes_tabs and mark == "\t")), None)
