"""Whatever leaves sandboxrun is redacted, and every part of it knows the same spellings of a secret."""

import base64
import json
import re
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest

from sandboxrun.network.masking import mask, spellings_to_mask
from sandboxrun.secrets.detectors import KnownSecrets, Secret
from tests.support.box import SECRET

VALUE = "can/ary+5f1c é0e7a/9b3d"
IN_JSON = json.dumps(VALUE)
LISTED = [VALUE, quote(VALUE), quote_plus(VALUE), IN_JSON, IN_JSON.replace("/", r"\/")]
NAMED = f"bots/{SECRET}"


def everything_said(box, *results):
    said = [result.err + result.out + json.dumps(result.report) for result in results]
    return "".join(said) + (box.state / "audit.jsonl").read_text()


@pytest.mark.parametrize("text", [*LISTED, *(base64.b64encode(b"x" + text.encode()).decode() for text in LISTED)])
def test_the_scan_and_the_gateway_know_the_same_spellings(text):
    assert KnownSecrets([Secret(VALUE.encode(), "KEY")]).find(text.encode())
    assert b"*" * 16 in mask(text.encode(), spellings_to_mask([VALUE.encode()]))


@pytest.mark.parametrize("text", [quote(VALUE).lower(), "".join(f"%{byte:02x}" for byte in VALUE.encode())])
def test_any_percent_encoding_is_found(text):
    assert KnownSecrets([Secret(VALUE.encode(), "KEY")]).find(f"GET /?q={text} HTTP".encode())


def test_a_conflict_is_redacted(box):
    box.write({NAMED: "old\n"})
    result = box.during("rm bots/canary-*", f"echo mine >> {NAMED}")
    again = box.cli("apply", "last")
    assert (result.code, again.code) == (122, 122) and SECRET not in everything_said(box, result, again)


def test_what_has_landed_is_redacted_in_show_and_undo(box):
    box.write({NAMED: "old\n"})
    results = [
        box.lands("rm bots/canary-*"),
        box.cli("show", "last"),
        box.cli("show", "--json"),
        box.cli("undo", "last"),
    ]
    assert box.has(NAMED) and SECRET not in everything_said(box, *results)


def test_the_errors_of_any_command_are_redacted(box):
    result = box.cli("show", SECRET)
    assert result.code == 125 and "there is no run [redacted]" in result.err


def test_verbose_says_what_happens_without_secrets(box):
    box.write({NAMED: "#!/bin/sh\n"})
    box.sh(f"chmod +x {NAMED}")
    result = box.lands("bots/canary-*; echo x > bots/a", flags=["--verbose"])
    for expected in (
        "hidden: .env, vault",
        "under bubblewrap",
        "bots/[redacted]",
        "evaluated 1 changes",
        "is promoted",
    ):
        assert expected in result.err
    assert SECRET not in result.err
    assert "is undone" in box.cli("undo", "last", "--verbose").err


@pytest.mark.parametrize("broken", ["pipeline.outcome.evaluate", "pipeline.run.admit"])
def test_a_fault_of_ours_names_a_file_with_its_redacted_traceback(box, broken):
    module, _, name = broken.rpartition(".")
    box.launch_after(f"import sandboxrun.{module} as m; m.{name} = lambda *_: {{}}[{SECRET!r}]")
    process = box.start(box.arguments("echo x > bots/a"))
    error = process.communicate()[1]
    text = Path(re.search(r"traceback in (\S+)", error)[1]).read_text()
    assert process.returncode == 125 and "KeyError: '[redacted]'" in text and SECRET not in error + text
    assert box.audit()[-1]["outcome"] == "error"
