"""An agent of our own that takes each turn as a shell script, and signals it through the same hook as the real ones."""

import base64
import json
import time

import pytest

PROFILE = """\
version: 1
resume: [--again]
turns:
  signals_start: true
  to_person: {person: '${text}'}
  to_agent: {agent: '${text}'}
"""
AGENT = """\
#!/bin/sh
echo ready
while read -r signal script; do
    [ "$signal" = quiet ] || bash "$SANDBOXRUN_TURN_HOOK" start < /dev/null
    output=$(sh -c "$script" 2>&1 < /dev/null | base64 -w0)
    answer=$([ "$signal" != turn ] || bash "$SANDBOXRUN_TURN_HOOK" end < /dev/null)
    printf '%s %s\\n' "$output" "$answer"
done
"""
TURNS = "write: {allow: [bots/, main.go]}\nland: turn\ngit: follow\n"


class Agent:
    def __init__(self, box, policy):
        box.write({".config/sandboxrun/agents/toy.yaml": PROFILE}, box.home)
        box.write({"toy": AGENT})
        (box.repo / "toy").chmod(0o755)
        self.box = box
        self.process = box.start(box.arguments(["./toy"], policy, () if policy else ["--land", "turn"]))
        assert self.process.stdout.readline() == "ready\n", self.process.stderr.read()

    def _send(self, signal, script):
        self.process.stdin.write(f"{signal} {script}\n")
        self.process.stdin.flush()
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        output, _, answer = line.partition(" ")
        return base64.b64decode(output).decode(), json.loads(answer.strip() or "{}")

    def turn(self, script):
        """Take a whole turn, and return what sandboxrun tells the person and the agent."""
        return self._send("turn", script)[1]

    def lands(self, script):
        answer = self.turn(script)
        assert answer.get("person", "").startswith("sandboxrun: landed"), answer
        return answer["person"]

    def begin(self, script):
        """Begin a turn without ending it, and return the script's output."""
        return self._send("begin", script)[0]

    def sees(self, script, wanted):
        """Wait until the script prints this, while sending no signal."""
        deadline = time.monotonic() + 10
        while (output := self._send("quiet", script)[0]) != wanted:
            assert time.monotonic() < deadline, output
            time.sleep(0.03)

    def end(self):
        return self.box.finish(self.process, "")


@pytest.fixture
def agent():
    started = []

    def start(box, policy=TURNS):
        started.append(Agent(box, policy))
        return started[-1]

    yield start
    for each in started:
        each.process.kill()
