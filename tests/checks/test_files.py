"""Checks on files, against real folders and no sandbox."""

import re
import subprocess

import pytest

from sandboxrun.checks import runner
from sandboxrun.checks.runner import check_requirements, field_of, run_checks
from sandboxrun.checks.scripts import scripts_of
from sandboxrun.errors import PolicyError
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change, entry_of, tree_order
from sandboxrun.policy.items import Check
from sandboxrun.workspace.states import ChangedTree, WorkingTree
from tests.support.box import ROOT
from tests.support.rules import policy_of

EXAMPLES = re.findall(r"```yaml\nversion: 1\n(.*?)```", (ROOT / "docs/checks.md").read_text(), re.DOTALL)
FORBID = "checks: [{files: ['bots/**/c.*'], forbid: {a.safe: false, a.run: '*', a.paths: /}}]"
BESIDE = "checks: [{files: 'bots/*/c.yaml', beside: p/s.md, require_text: '(?m)^# Safety$'}]"
LINES = r"""checks: [{files: m.go, added_lines: '^\s*(_ "\w+"|//.*)?$', removed_lines: '^\s*$'}]"""
BOMB = "k0: &k0 [x]\n" + "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n},' * 9}]\n" for n in range(12))


def entries(top):
    return {
        str(path.relative_to(top)): entry_of(path.lstat(), str(path.readlink()) if path.is_symlink() else "")
        for path in top.rglob("*")
    }


@pytest.fixture
def faults(tmp_path):
    """The findings on what a script does to some files."""

    def judge(policy, script="", before="", files=None):
        old, new = tmp_path / "old", tmp_path / "new"
        old.mkdir()
        subprocess.run(["sh", "-ec", f"{before or ':'}; cp -a . ../new; cd ../new; {script}"], cwd=old, check=True)
        for name, data in (files or {}).items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).write_bytes(data.encode() if isinstance(data, str) else data)
        a, b = entries(old), entries(new)

        def state(top, found, path):
            entry = found.get(path)
            return entry and (entry.kind, (top / path).read_bytes() if entry.kind == "file" else entry.content)

        changes = [Change(p, a.get(p), b.get(p)) for p in a | b if state(old, a, p) != state(new, b, p)]
        changes.sort(key=tree_order)
        with Tree(str(old)) as repo, Tree(str(new)) as written:
            before = WorkingTree(repo)
            found = run_checks(policy_of(policy), before, ChangedTree(before, written, changes), changes, None).findings
        assert not any("could not be judged" in finding.message for finding in found)
        return found

    return judge


@pytest.mark.parametrize(
    ("ending", "text"),
    [
        *(("yaml", f"a: {{safe: {word}}}") for word in ("false", "no", "Off", '"false"', "0", "0x0", "''", "~", "n")),
        *(("yaml", f"a: {{paths: [ok, '{path}']}}") for path in ("/", "//", "/.", "/etc/..", " / ", "/../")),
        ("yaml", "x: &x {safe: no}\na: *x"),
        ("yaml", "x: &x {safe: no}\na: {<<: *x}"),
        ("yaml", "x: &x {safe: no}\na: {safe: yes, <<: *x}"),
        ("yaml", "b: 1\n---\na: {safe: no}"),
        ("yaml", "a: {safe: no}\na: {safe: yes}"),
        ("yaml", "a.safe: no"),
        ("yaml", "A: {SAFE: no}"),
        ("yaml", "a: [{safe: no}]"),
        ("yaml", "a: {run: '*'}"),
        ("yaml", "a: {run: 'ls, *'}"),
        ("yaml", "a: {run: !!binary Kg==}"),
        ("yaml", "a: {safe: !!bool what}"),
        ("yaml", "a: &a [*a]"),
        ("yaml", "a: ["),
        ("yaml", "a.safe = false"),
        ("yaml", "\ufeffa:\r\n  safe: no\r\n"),
        ("yaml", "a: {safe: no}".encode("utf-16")),
        ("yaml", "a: {safe: no}".encode("utf-16-le")),
        pytest.param("yaml", BOMB, id="bomb"),
        pytest.param("yaml", "#" * 5_000_000, id="huge"),
        pytest.param("json", "[" * 100_000, id="deep"),
        ("json", '{"a": {"s\\u0061fe": false}}'),
        ("json", '{"a": {"safe": false, "safe": true}}'),
        ("toml", "[a]\nsafe = false"),
        ("md", "---\na: {safe: no}\n---\ntext"),
        ("md", "+++\na.safe = false\n+++\n"),
        ("md", "\n---\nb: 1\n---\n"),
        ("md", "---\nb: 1\n"),
    ],
)
def test_a_forbidden_or_unclear_value_fails(faults, ending, text):
    found = faults(FORBID, files={f"bots/x/c.{ending}": text})
    assert {(f.rule, f.action, f.path, f.source) for f in found} == {
        ("checks", "refuse", f"bots/x/c.{ending}", "p.yaml:2")
    }


@pytest.mark.parametrize(
    ("ending", "text"),
    [
        ("yaml", ""),
        ("yaml", "---\na: {safe: true, run: [ls, 'git *'], paths: [/srv, .]}\nwhen: 2024-01-01\n---\n"),
        ("yaml", "x: &x {safe: no}\na: {<<: *x, safe: yes}"),
        ("yaml", "a: {safe: yes}".encode("utf-16")),
        ("toml", "when = 2024-01-01\n[a]\nsafe = true"),
        ("md", "---\r\nb: 1\r\n---\r\ntext\n---\na: {safe: no}"),
    ],
)
def test_a_safe_file_passes(faults, ending, text):
    assert not faults(FORBID, files={f"bots/x/c.{ending}": text})


@pytest.mark.parametrize(
    ("before", "script", "fails"),
    [
        ("", "ln -s ../bad/c.yaml bots/c.yaml", True),
        ("", "ln -s ../bad bots/x", True),
        ("", "ln -s ../good bots/x; ln -s . bots/loop", False),
        ("ln -s ../good bots/x", "cp bad/c.yaml good/", True),
        ("ln -s ../via bots/x; ln -s good via", "ln -sfn bad via", True),
        ("ln -s ../bad bots/a", "ln -s ../bad bots/b", True),
        ("ln -s ../bad bots/x", "touch bots/other", False),
        ("", "ln -s nowhere bots/c.yaml", True),
        ("", "ln -s c.yaml bots/c.yaml", True),
        ("", "ln -s ../.. bots/x", True),
        ("cp bad/c.yaml bots/", "rm -r bots", False),
    ],
)
def test_links_are_followed(faults, before, script, fails):
    start = "mkdir bots bad good; echo 'a.safe: no' > bad/c.yaml; echo 'b: 1' > good/c.yaml"
    assert bool(faults(FORBID, script, f"{start}; {before or ':'}")) == fails


@pytest.mark.parametrize(
    ("script", "fails"),
    [
        ("rm bots/x/p/s.md", True),
        ("echo hi > bots/x/p/s.md", True),
        ("mkdir bots/y; touch bots/y/c.yaml", True),
        ("rm -r bots/x", False),
        (r"printf '# Safety\r\nmore' > bots/x/p/s.md", False),
    ],
)
def test_a_neighbour(faults, script, fails):
    before = "mkdir -p bots/x/p; touch bots/x/c.yaml; echo '# Safety' > bots/x/p/s.md"
    assert bool(faults(BESIDE, script, before)) == fails


@pytest.mark.parametrize(
    ("script", "fails"),
    [
        ("""sed -i '1a _ "os"' m.go""", False),
        ("echo code >> m.go", True),
        (r"printf '// x\rcode\n' >> m.go", True),
        (r"printf 'one\n// x\rtwo\n' > m.go", True),
        (r"printf 'two\none\n' > m.go", True),
        ("rm m.go", True),
        ("rm m.go; mkdir m.go", True),
        ("rm m.go; echo code > other; ln -s other m.go", True),
    ],
)
def test_lines(faults, script, fails):
    assert bool(faults(LINES, script, r"printf 'one\ntwo\n' > m.go")) == fails


def test_a_catastrophic_match_is_cut_short(faults, monkeypatch):
    monkeypatch.setattr(runner, "CPU_SECONDS", 0.1)
    assert (
        "took more" in faults("checks: [{files: a, require_text: '^(a+)+$'}]", files={"a": "a" * 99 + "!"})[0].message
    )


def test_a_schema_is_the_one_from_before(faults):
    found = faults(
        "checks: [{files: a, schema: s.json}]", "echo {} | tee a > s.json", """echo '{"required":["k"]}' >s.json"""
    )
    assert {(f.path, f.action) for f in found} == {("s.json", "hold"), ("a", "refuse")}


def test_a_schema_fetches_nothing(faults, tmp_path):
    (tmp_path / "s.json").write_text("{}")
    policy = f"checks: [{{files: a, schema: {{$ref: 'file://{tmp_path}/s.json'}}}}]"
    assert "not inside it" in faults(policy, "echo {} > a")[0].message


@pytest.mark.parametrize(
    ("example", "path", "text", "fails"),
    [
        (2, ".mcp.json", '{"mcpServers": {"tickets": {"command": "tickets-mcp", "args": ["--read-only"]}}}', False),
        (2, ".mcp.json", '{"mcpServers": {"tickets": {"command": "sh"}}}', True),
        (2, ".mcp.json", '{"mcpServers": {"other": {}}}', True),
        (3, "agents/a.md", "---\nname: a\ndescription: Reviews. Do not use for edits.\n---\n", False),
        (3, "agents/a.md", "---\nname: a\ndescription: Reviews.\n---\nDo not use for edits.", True),
        (3, "agents/a.md", "No front matter", True),
    ],
)
def test_the_manuals_examples(faults, example, path, text, fails):
    assert bool(faults(EXAMPLES[example], files={path: text})) == fails


@pytest.mark.parametrize(
    "text", [None, "status: approved", "---\nstatus: draft\n---\n", "---\nStatus: approved\n---\n"]
)
def test_a_requirement_that_is_not_met(tmp_path, text):
    if text:
        (tmp_path / "PLAN.md").write_text(text)
    found = check_requirements(policy_of(EXAMPLES[1]), str(tmp_path), None).findings
    assert [(f.rule, f.path) for f in found] == [("requires", "PLAN.md")]


def test_a_requirement_freezes_the_link_and_its_target(tmp_path):
    (tmp_path / "real").write_text("---\nstatus: approved\n---\n")
    (tmp_path / "PLAN.md").symlink_to("real")
    required = check_requirements(policy_of(EXAMPLES[1]), str(tmp_path), None)
    assert not required.findings and set(required.frozen) == {"PLAN.md", "real"}


def test_a_field(tmp_path):
    (tmp_path / "c.yaml").write_text("a: {b: {type: deep}}\nagent: {type: robot}\n")
    with Tree(str(tmp_path)) as tree:
        assert [field_of(WorkingTree(tree), "c.yaml", key) for key in ("type", "a.b.type", "none")] == [
            "robot",
            "deep",
            None,
        ]


@pytest.mark.parametrize(
    "check",
    ["{name: x}", "{files: a, require_text: '('}", "{forbid: {a: 1}}", "{run: make test}", "{files: a, schema: 1}"],
)
def test_a_bad_check_names_its_line(check):
    with pytest.raises(PolicyError, match=r"p\.yaml:2"):
        policy_of(f"checks: [{check}]")


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (("./t.sh", "data"), {"t.sh"}),
        (("bash", "-euo", "pipefail", "t.sh"), {"t.sh"}),
        (("sh", "-ec", "grep x data && A=1 timeout 5 node t.js; . ./lib"), {"t.js", "lib"}),
        (("make", "-f", "ci.mk"), {"ci.mk"}),
        (("go", "build", "./..."), set()),
    ],
)
def test_scripts_are_told_from_data(run, expected):
    assert set(scripts_of(Check(run=run))) == expected
