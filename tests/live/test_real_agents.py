"""The real agents, open in a terminal through three turns."""

import time
from contextlib import closing

import pytest

from tests.agents.test_real import CLIS, KEY, NAMES, search_path
from tests.support import models
from tests.support.servers import serve
from tests.support.terminal import Terminal

POLICY = "write: {allow: [bots/]}\nland: auto\n"
COMMANDS = {
    "apple": "echo apple > bots/fruit",
    "mango": "env sed -i s/user/mango/ bots/fruit",
    "lychee": "echo lychee > bots/more; echo lychee >> README.md",
    "Put those paths back": "git checkout README.md",
}


@pytest.mark.parametrize("name", [name for name in NAMES if "aider" not in str(name)])
def test_three_turns(box, tool, name):
    cli = CLIS[name]

    def ask(text, is_done):
        terminal.tmux("send-keys", "-l", text)
        if text != cli.leave:  # an Enter that is still queued may end the agent before its screen shows the text
            terminal.wait_for(text)
        deadline = time.monotonic() + 60
        while not is_done():  # an Enter right after typing counts as part of a paste
            assert time.monotonic() < deadline, terminal.screen()
            time.sleep(0.3)
            terminal.press("Enter")

    def turns():
        return [record["outcome"] for record in box.audit()] if (box.state / "audit.jsonl").exists() else []

    if name == "qwen":  # our repeated Enter would submit its suggestion
        box.write({".qwen/settings.json": '{"ui": {"enableFollowupSuggestions": false}}'})
    with serve(models.by_prompt(COMMANDS)) as model:
        env = {"PATH": search_path(tool, name), cli.key: KEY, cli.url: model.url}
        with closing(Terminal(box, env)) as terminal:
            terminal.sandboxrun(box.arguments([name, *cli.interactive], POLICY))
            terminal.wait_for(cli.prompt, 60)
            ask("apple", turns)
            # The hooks of copilot cannot show a message.
            terminal.wait_for("Finished apple" if name == "copilot" else "sandboxrun: landed 1 file")
            assert box.read("bots/fruit") == "apple\n"
            box.sh("echo user >> bots/fruit")
            ask("mango", lambda: len(turns()) == 2)
            terminal.wait_for("Finished mango")
            assert box.read("bots/fruit") == "apple\nmango\n"
            ask("lychee", lambda: len(turns()) == 4)
            assert turns() == ["promoted", "promoted", "refused", "promoted"]
            ask(cli.leave, lambda: len(turns()) == 5)
            terminal.wait_for("exit=0")
    assert box.read("bots/more") == "lychee\n" and box.read("README.md") == "readme\n"
