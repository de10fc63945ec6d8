import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxrun.policy.keys import Rule
from sandboxrun.policy.patterns import AllowPatterns, DenyPatterns
from sandboxrun.secrets.files import is_secret_name


def permits(pattern, path):
    permitting = AllowPatterns([Rule("k", pattern)], lambda folder: folder == "agents")
    return bool(permitting.match(path.rstrip("/"), path.endswith("/")))


def forbids(pattern, path):
    return bool(DenyPatterns([Rule("k", pattern)]).match(path.rstrip("/"), path.endswith("/")))


@pytest.mark.parametrize("pattern", ["agents/", "./agents/", "/agents/", "agents/**", "agents"])
def test_every_spelling_of_a_tree_means_that_tree_alone(pattern):
    assert all(permits(pattern, path) for path in ("agents/", "agents/x", "agents/a/b/.c"))
    assert not any(permits(pattern, path) for path in ("evil/agents/x", "agents-old/x", "Agents/x", "agents"))


@pytest.mark.parametrize(
    ("pattern", "yes", "no"),
    [
        ("README.md", ["README.md"], ["docs/README.md", "README.md/x", "README.md/", "README.md\n"]),
        ("*.md", ["a.md", ".md"], ["docs/a.md", "a.md/x"]),
        ("src/*", ["src/a", "src/d/"], ["src/d/a", "src"]),
        ("a/**/c.yaml", ["a/c.yaml", "a/b/b/c.yaml"], ["a/bc.yaml", "x/a/c.yaml"]),
        ("a/*/", ["a/b/", "a/b/c/d"], ["a/b"]),
        ("app/[id].tsx", ["app/[id].tsx"], ["app/i.tsx"]),
        ("**", ["a", "a/b\n/c"], []),
    ],
)
def test_permitting_patterns_are_anchored(pattern, yes, no):
    assert [path for path in yes + no if permits(pattern, path)] == yes


@pytest.mark.parametrize(
    ("pattern", "yes", "no"),
    [
        ("secret", ["secret", "a/SECRET", "a/secret/b", "a\nb/secret", "\udcff/secret"], ["secrets"]),
        ("/top/", ["top/", "top/a"], ["a/top/b", "top"]),
        ("./top", ["top"], ["a/top"]),
        ("locked/*", ["locked/a", "locked/a/b"], ["x/locked/a"]),
        ("/app/[id].tsx", ["app/[id].tsx", "app/i.tsx"], ["app/x.tsx"]),
        ("#notes", ["#notes"], ["notes"]),
    ],
)
def test_forbidding_patterns_read_as_in_gitignore(pattern, yes, no):
    assert [path for path in yes + no if forbids(pattern, path)] == yes


def test_secret_names():
    secrets = [".env", ".ENV", ".env.prod", "prod.env", ".env~", "#.env#", ".prod.env.swp", ".envrc", ".netrc"]
    secrets += ["id_rsa", "id_ed25519_work", ".env.example.bak", ".env-local", ".env copy", ".pypirc"]
    plain = [".env.example", ".env.sample", ".env.template", "env", "env.py", "id_rsa.pub", "environment.yml"]
    assert [name for name in secrets + plain if is_secret_name(name)] == secrets


NAMES = st.lists(st.text("aAkK.*?# \u212a\u017fs", min_size=1, max_size=3), min_size=1, max_size=3).map("/".join)


@given(st.sampled_from(["{}", "/{}", "./{}", "{}/", "**/{}"]), NAMES, NAMES, st.booleans())
def test_the_shortcut_before_matching_changes_no_answer(form, pattern, path, is_dir):
    quick, full = (DenyPatterns([Rule("k", form.format(pattern))]) for _ in range(2))
    full._clues = ("",)
    for subject in (path, pattern.replace("*", "x").replace("?", "y").swapcase()):
        assert quick.match(subject, is_dir) == full.match(subject, is_dir)
