import pytest

from sandboxrun.judge.commands import judge_command, matches
from tests.support.rules import policy_of


@pytest.mark.parametrize(
    ("pattern", "yes", "no"),
    [
        (
            "git push",
            ["git push", "git -C dir -c a=b --no-pager push origin", "git-push"],
            ["git stash push", "git --no-pager stash push", "git -C push log", "git", "gitk push"],
        ),
        (
            "git commit --no-verify",
            ["git commit -m x --no-verify", "git commit -anm x", "git commit --no-veri"],
            ["git commit -m --no-verify", "git commit -- --no-verify", "git commit --no-edit", "git push --no-verify"],
        ),
        ("git clean -f", ["git clean -xdf", "git clean --force"], ["git clean -n", "git clean --f"]),
        ("rm -rf", ["rm -fr x", "rm -r x -f"], ["rm -r x"]),
        ("npm publish", ["npm --prefix dir publish"], ["npm run publish"]),
        ("curl", ["curl", "curl -s x"], ["curly"]),
    ],
)
def test_a_rule_is_a_program_its_subcommand_and_flags_anywhere(pattern, yes, no):
    assert [line for line in yes + no if matches(pattern, line.split()[0], line.split()[1:])] == yes


def test_an_allowlist_goes_by_the_file_and_not_by_the_name_it_claims():
    policy = policy_of("commands: {allow: [ls], deny: [curl]}")
    assert judge_command(policy, "/bin/ls", ["ls"]) is None
    assert judge_command(policy, "/bin/rm", ["ls"]).rule == "commands.allow"
    assert judge_command(policy, "/bin/rm", ["rm"], is_wrapped=True) is None
    assert judge_command(policy, "/bin/curl", ["ls"], is_wrapped=True).rule == "commands.deny"
