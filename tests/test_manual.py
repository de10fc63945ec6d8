"""Every policy in the manual loads, every command in it runs, and every link leads somewhere."""

import re
import shlex
import signal
import subprocess

import pytest
import yaml

from sandboxrun.agents.profile import Profile
from sandboxrun.policy.document import read_document
from sandboxrun.policy.schema import PolicyFile
from tests.support.box import ROOT

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
# What the tests put in place of the agents, which have tests of their own.
STAND_IN = """#!/bin/sh
case "$*" in *login*) mkdir -p ~/.claude ~/.codex; echo '{"a": 1}' |
tee ~/.claude/.credentials.json > ~/.codex/auth.json;;
*) mkdir -p agents; echo "$*" >> agents/notes.txt;; esac
"""


def blocks(name, languages):
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```", PAGES[name].read_text(), re.DOTALL | re.MULTILINE)
    return [text for language, text in found if language in languages]


def commands(name):
    return [line for text in blocks(name, ("sh",)) for line in text.splitlines() if "sandboxrun " in line]


@pytest.mark.parametrize(
    "text", [text for name in PAGES for text in blocks(name, ("yaml",))], ids=lambda text: text[:24]
)
def test_each_policy_and_profile_loads(text):
    keys = yaml.safe_load(text)
    kind = Profile if "endpoints" in keys else PolicyFile
    whole = text if "version" in keys else f"version: 1\n{text}"
    assert set(keys) <= set(read_document(whole.encode(), "manual.yaml", kind)[1])


@pytest.mark.parametrize("name", [name for name in PAGES if commands(name)])
def test_each_command_runs(box, name):
    tools = box.root / "tools/bin"
    box.write({"sandboxrun": f'#!/bin/sh\nexec {shlex.join(box.launcher)} "$@"\n'}, tools)
    box.write(dict.fromkeys(("claude", "npx", "pytest", "npm", "make"), STAND_IN), tools)
    box.sh(f"chmod +x {tools}/*")
    box.env |= {"PATH": f"{tools}:{box.env['PATH']}", "ANTHROPIC_API_KEY": "invented", "OPENAI_API_KEY": "invented"}
    box.lands("true")
    for line in commands(name):
        line_with_head = line.replace("--head HASH", f"--head {box.audit()[-1]['hash']}")
        if "--follow" in line:
            with box.start(shlex.split(line, comments=True)[1:]) as following:
                assert following.stdout.readline().startswith("{")
                following.send_signal(signal.SIGINT)
        else:
            subprocess.run(
                ["bash", "-ec", line_with_head], cwd=box.repo, env=box.env, check=True, stdin=subprocess.DEVNULL
            )


@pytest.mark.parametrize("name", PAGES)
def test_each_link_leads_somewhere(name):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]


def test_the_demo_shows_a_promotion_and_a_refusal(box):
    done = subprocess.run([ROOT / "bin/demo"], env=box.env, capture_output=True, text=True, check=True)
    assert re.findall(r"^sandboxrun: (promoted|refused)", done.stderr, re.MULTILINE) == ["promoted", "refused"]
