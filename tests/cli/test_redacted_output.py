"""Text that the command line adds to a report, or prints without one, is redacted too."""

from tests.support.box import SECRET

NAMED = f"bots/{SECRET}"


def test_the_suggested_apply_command(box):
    box.write({NAMED: "old\n"})
    box.during("rm bots/canary-*", f"echo mine >> {NAMED}")
    result = box.cli("apply", "last", "--only", NAMED)
    assert result.code == 122 and "--overwrite" in result.err and SECRET not in result.err


def test_the_remarks_of_learn(box):
    box.write({NAMED: "old\n"})
    script = 'for name in bots/canary-*; do touch "$name.tmp"; rm "$name.tmp"; done; echo x > a'
    result = box.cli("learn", "-o", str(box.root / "learned.yaml"), "--", "sh", "-c", script)
    assert result.code == 0 and "temporary paths" in result.err and SECRET not in result.err


def test_an_error_in_the_arguments(box):
    for arguments in ([SECRET], ["--workspace", SECRET, "--", "true"]):
        result = box.cli(*arguments)
        assert result.code == 125 and "[redacted]" in result.err and SECRET not in result.err


def test_show_knows_the_secrets_of_the_env_file(box):
    value = "canary-31c8e5a07f9b2d64"
    box.write({"outside.env": f"TOKEN={value}\n"}, under=box.root)
    box.write({f"bots/{value}": "old\n"})
    box.lands("rm bots/canary-*", flags=["--env-file", str(box.root / "outside.env")])
    result = box.cli("show")
    assert "bots/[redacted]" in result.out and value not in result.out


def test_the_failure_of_a_thread_that_has_no_owner(box):
    box.launch_after(
        "import sandboxrun.cli.run as m; from sandboxrun.threads import start_thread; real = m.run\n"
        f"m.run = lambda request: start_thread('late', lambda: {{}}[{SECRET!r}]).join() or real(request)"
    )
    error = box.start(box.arguments("true")).communicate()[1]
    assert "KeyError('[redacted]')" in error and SECRET not in error
