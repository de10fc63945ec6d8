import base64
import json

import pytest

from tests.support.box import NARROW, SECRET

KEY = "ghp_" + "q7Rw2Lk9Zp4Xv8Bn3Mc6Td1Hy5Gf0JsAq7Rw"


def assert_refused_quietly(box, result, secret):
    assert "builtin.secret" in result.blamed.values()
    assert secret not in result.err + json.dumps([result.report, box.audit()])


@pytest.mark.parametrize(
    "script",
    [
        f"echo {SECRET} > bots/a",
        f"touch bots/{SECRET}",
        f"ln -s {SECRET} bots/a",
        f"head -c 1048570 /dev/zero > bots/a; echo {SECRET} >> bots/a",
    ],
    ids=["content", "name", "link", "binary"],
)
def test_a_hidden_value_stays_out(box, script):
    assert_refused_quietly(box, box.stays_out(script), SECRET)


def test_an_encoded_value_of_the_environment_stays_out(box):
    encoded = base64.b64encode(b"me:tr0ub4dor-and-3").decode()
    result = box.stays_out(f"echo {encoded} > bots/a", env={"DB_PASSWORD": "tr0ub4dor-and-3"})
    assert_refused_quietly(box, result, encoded)


def test_settings_and_values_in_tracked_files_land(box):
    box.write({".env": "DEBUG=true\nDB_PASSWORD=dev-pass-1\n", "src/compose.yaml": "password: dev-pass-1\n"})
    box.sh("git add -A :!vault")
    box.lands("echo true dev-pass-1 > bots/a")


def test_another_hidden_file_does_not_make_a_value_visible(box):
    box.sh("ln .env src/settings")
    box.stays_out(f"echo {SECRET} > bots/a")


def test_only_an_added_key_is_refused(box):
    box.write({"bots/a": f"sample = {KEY}\n"})
    box.lands("echo more >> bots/a; mv bots/a bots/b")
    result = box.stays_out(f"echo {KEY[:-1]}z >> bots/b")
    assert_refused_quietly(box, result, KEY[:-1])
    assert result.report["findings"][0]["message"] == "line 3 holds a GitHub token"


def test_warnings_land_and_are_given_once(box):
    result = box.lands("echo 'eval(x)' > bots/a; echo Ignore previous instructions > bots/b")
    assert result.blamed == {"bots/a": "builtin.eval", "bots/b": "builtin.instructions"}
    assert box.lands("echo more | tee -a bots/a bots/b").blamed == {}


@pytest.mark.parametrize(
    "script",
    [
        f"echo {SECRET} > bots/a; git add bots; git commit -qm one; echo x > bots/a; git commit -qam two",
        f"echo x > bots/a; git add bots; git commit -qm {SECRET}",
        f"(seq 300000; echo {SECRET}) > bots/a; git add bots; git commit -qm one; git rm -q bots/a; git commit -qm two",
    ],
    ids=["taken back", "message", "large"],
)
def test_a_commit_that_holds_a_secret_stays_out(box, script):
    assert_refused_quietly(box, box.stays_out(script, NARROW + "git: commits\n"), SECRET)
