from contextlib import closing

import pytest

from tests.support.terminal import Terminal


@pytest.mark.parametrize(("answer", "code", "status"), [("a", 0, ["promoted"]), ("", 121, ["held"]), ("d", 121, [])])
def test_review_asks_at_once_on_a_terminal(box, answer, code, status):
    with closing(Terminal(box)) as terminal:
        terminal.sandboxrun(box.arguments("printf 'new\\033[2J\\n' > bots/a", flags=["--review"]))
        terminal.wait_for("[a]pply")
        terminal.type("v")
        terminal.wait_for("+new\\x1b[2J")
        assert "\x1b[32m+new" in terminal.screen("-e")
        terminal.type(answer)
        terminal.wait_for(f"exit={code}")
    assert [run["status"] for run in box.cli("runs", "--json").json] == status
    assert box.has("bots/a") == (code == 0)
