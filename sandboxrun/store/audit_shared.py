"""Reading the audit chain in a shared ledger."""

from collections.abc import Iterator

from sandboxrun.store.ledger import Ledger

_PAGE = 200


class SharedTrail:
    """The records that were there when it was opened. An offset is the number of the record that ends there."""

    is_torn = False

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.end: int = ledger.read("SELECT coalesce(max(number), 0) FROM sandboxrun_records")[0][0]

    def _page(self, after: int, last: int, order: str) -> list[tuple[int, bytes]]:
        query = f"SELECT number, line FROM sandboxrun_records WHERE number > ? AND number <= ? ORDER BY number {order}"
        rows = self._ledger.read(f"{query} LIMIT {_PAGE}", after, last)
        return [(number, f"{line}\n".encode()) for number, line in rows]

    def lines(self, start: int = 0) -> Iterator[tuple[int, bytes]]:
        while page := self._page(start, self.end, "ASC"):
            yield from page
            start = page[-1][0]

    def lines_backwards(self) -> Iterator[tuple[int, bytes]]:
        end = self.end
        while page := self._page(0, end, "DESC"):
            yield from ((number - 1, line) for number, line in page)
            end = page[-1][0] - 1

    def bookmark(self, offset: int) -> tuple[int, str]:
        rows = self._ledger.read("SELECT hash FROM sandboxrun_records WHERE number = ?", offset)
        return offset, rows[0][0] if rows else ""

    def resume(self, bookmark: tuple[int, str]) -> int:
        return bookmark[0] if self.bookmark(bookmark[0]) == bookmark else 0
