import pytest

from sandboxrun.judge.changes import ChangeSet, Touch, tree_order
from sandboxrun.judge.paths import Facts
from sandboxrun.judge.verdict import judge
from tests.support.rules import added, deleted, rules_of

WIDE = "write: {allow: ['**']}"


def verdict(policy, *changes, touches=(), **facts):
    changes = sorted((added(c) if isinstance(c, str) else c for c in changes), key=tree_order)
    return judge(rules_of(policy), Facts(**facts), ChangeSet(tuple(changes), tuple(touches)))


def blamed(*arguments, **options):
    return {finding.path: finding.rule for finding in verdict(*arguments, **options).findings}


def landing(*arguments, **options):
    return [change.path for change in verdict(*arguments, **options).changes]


def test_every_finding_is_listed_with_its_policy_line():
    found = verdict("write:\n  allow: [a/]\n  deny: [x]", "a/x", "b", "c").findings
    assert [(f.path, f.source) for f in found] == [("a/x", "p.yaml:4"), ("b", "p.yaml:3"), ("c", "p.yaml:3")]


@pytest.mark.parametrize("pattern", ["*/", "*/**", "**/*/"])
def test_allowing_every_folder_allows_no_file_at_the_top(pattern):
    assert blamed(f"write: {{allow: ['{pattern}']}}", "a/", "a/x", "top") == {"top": "write.allow"}


def test_no_allowlist_permits_nothing():
    assert blamed("hide: [x]", "a") == {"a": "write.allow"}


def test_hide_beats_deny_which_beats_discard_and_review():
    policy = "write: {allow: ['**'], deny: [a, b], discard: [a, b, c], review: [a, b, d]}\nhide: [a]"
    assert blamed(policy, "a", "b", "c", "d") == {"a": "hide", "b": "write.deny", "d": "write.review"}


def test_parents_of_an_allowed_path_may_be_made_but_not_any_folder():
    assert not blamed("write: {allow: [a/b/c.txt]}", "a/", "a/b/")
    assert blamed("write: {allow: ['**/*.md']}", "a/", "a/x.md", "b/") == {"b": "write.allow"}


def test_a_secret_name_is_litter_only_inside_a_discarded_folder():
    changes = ("node_modules/", "node_modules/.env", "dist/", "dist/.env", ".env")
    assert blamed(WIDE, *changes, ignored={"dist", "dist/.env", ".env"}) == {".env": "builtin.hidden"}


def test_a_new_virtualenv_is_litter_even_when_named_dot_env():
    result = verdict("write: {allow: []}", ".env/", ".env/pyvenv.cfg", ".env/bin/", ".env/bin/python")
    assert not (result.findings or result.changes or result.discarded)


def test_a_marker_cannot_turn_the_users_folder_into_litter():
    assert landing(WIDE, "src/pyvenv.cfg", "src/work.py") == ["src/pyvenv.cfg", "src/work.py"]


def test_discard_takes_neither_a_tracked_path_nor_a_named_one():
    policy = "write: {allow: ['**', b.log], discard: ['*.log']}"
    assert landing(policy, "a.log", "b.log", "c.log", tracked={"a.log"}) == ["a.log", "b.log"]


def test_an_ignored_folder_that_allow_names_lands():
    assert landing("write: {allow: [dist/]}", "dist/", "dist/a", ignored={"dist", "dist/a"}) == ["dist", "dist/a"]


def test_a_new_folder_of_discarded_files_is_no_violation():
    assert not blamed("write: {allow: []}", "logs/", "logs/a.log", ignored={"logs/a.log"})


def test_a_deleted_folder_takes_its_caches_but_not_its_ignored_files():
    changes = map(deleted, ("a/", "a/__pycache__/", "a/__pycache__/x", "b/", "b/db", "b/x"))
    assert landing(WIDE, *changes, ignored={"b/db"}) == ["a", "a/__pycache__", "a/__pycache__/x", "b/x"]


@pytest.mark.parametrize(
    ("links", "is_refused"),
    [
        (["a/l -> ../README.md"], False),
        (["a/l -> /repository/a"], False),
        (["a/l -> l"], False),
        (["a/l -> ../../x"], True),
        (["a/l -> /repository/../x"], True),
        (["a/l -> /repository-2/x"], True),
        (["a/l -> up/..", "a/up -> .."], True),
        (["a/l -> ../.git/hooks"], True),
        (["a/l -> ../x/.env"], True),
        (["a/l -> ../locked/x"], True),
    ],
)
def test_where_a_new_link_may_lead(links, is_refused):
    assert ("a/l" in blamed("write: {allow: ['**'], deny: [/locked/]}", *links)) == is_refused


@pytest.mark.parametrize(
    ("allow", "is_held"),
    [("'**'", True), (".github/", True), ("'.github/workflows/*.yml'", True), (".github/workflows/", False)],
)
def test_what_ci_runs_must_be_spelled_out(allow, is_held):
    assert bool(blamed(f"write: {{allow: [{allow}]}}", ".github/workflows/ci.yml")) == is_held


@pytest.mark.parametrize(
    "changes", [[".github -> x"], ["a/.Claude/settings.json"], ["r/HEAD", "r/objects/", "r/refs/"], ["hooks/x"]]
)
def test_other_ways_to_make_the_host_run_something_are_held(changes):
    assert "builtin.held" in blamed(WIDE, *changes, host_runs=frozenset({"hooks"})).values()


def test_an_undone_touch_refuses_or_warns_but_a_save_does_neither():
    touches = [Touch("tmp1", False, True, "tmp2"), Touch("tmp2", False, True, "ok"), Touch("gone", False, True)]
    assert blamed("write: {allow: [ok]}", "ok", touches=touches) == {"gone": "write.allow"}
    assert [f.action for f in verdict("write: {allow: [ok], undone: warn}", touches=touches).findings] == ["warn"]


def test_moving_an_existing_file_onto_an_allowed_path_is_no_save():
    assert blamed("write: {allow: [ok]}", "ok", touches=[Touch("old", False, False, "ok")]) == {"old": "write.allow"}
