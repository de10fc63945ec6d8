"""How the commands read their arguments."""

import pytest

from sandboxrun.cli.arguments import parser_for, read_arguments
from sandboxrun.cli.commands.access import allow
from sandboxrun.cli.commands.authoring import explain, learn
from sandboxrun.cli.commands.kept import exec_, runs
from sandboxrun.errors import UsageError


def read(command, line):
    given = read_arguments(parser_for("command", command), line.split())
    return {name: value for name, value in given.items() if value}


@pytest.mark.parametrize(
    ("command", "line", "expected"),
    [
        (
            exec_,
            "last --repo r -- git log -- --repo",
            {"run": "last", "repo": "r", "argv": ["git", "log", "--", "--repo"]},
        ),
        (explain, "a --json b --host h --host i", {"subjects": ["a", "b"], "as_json": True, "host": ["h", "i"]}),
        (allow, "reveal --remove -- -odd", {"kind": "reveal", "remove": True, "value": "-odd"}),
        (learn, "-o p.yaml ls -o x --force", {"output": "p.yaml", "argv": ["ls", "-o", "x", "--force"]}),
    ],
)
def test_options_stand_anywhere_but_in_the_command(command, line, expected):
    assert read(command, line) == expected


@pytest.mark.parametrize(
    ("command", "line", "problem"),
    [
        (runs, "--key=secret", "^there is no option --key$"),
        (runs, "-- a secret", "too many: a$"),
        (runs, "-n -1", "whole number"),
        (runs, "--js", "there is no option"),
        (exec_, "last --", "COMMAND"),
        (allow, "port 80", "host"),
    ],
)
def test_bad_usage_is_named(command, line, problem):
    with pytest.raises(UsageError, match=problem):
        read(command, line)


@pytest.mark.parametrize(
    ("line", "advice"),
    [("aply last", "`apply`"), ("claude", "`--`"), ("audit --head 0", "verify"), ("audit verify --user a", "whole")],
)
def test_a_word_that_would_be_ignored_is_an_error(box, line, advice):
    result = box.cli(*line.split())
    assert result.code == 125 and advice in result.err
