"""The sentences of a report that are recognised again later. A stored report has only their text, so keep it."""

WITHDRAWN = "the run goes on from here, so this cannot be applied again"  # a note on an undo
# These entries of `not_checked` ask nothing of the user.
NOT_RECORDED = "the programs that it started, since audit.programs is false"
NO_EXIT_CODES = "the exit codes of programs, which take Linux 6.15"
TOO_MANY_AT_ONCE = "the exit codes of some programs, since too many ran at once (see `ulimit -Hn`)"
_CHECK = "check '"


def check_label(title: str) -> str:
    """Return the start of each entry of `checked` or `not_checked` that is about a policy's check."""
    return f"{_CHECK}{title}'"


def is_skipped_check(gap: str) -> bool:
    return gap.startswith(_CHECK)


def is_routine(gap: str) -> bool:
    """Tell whether a short summary may leave out this entry of `not_checked`."""
    return gap in (NOT_RECORDED, NO_EXIT_CODES, TOO_MANY_AT_ONCE) or is_skipped_check(gap)
