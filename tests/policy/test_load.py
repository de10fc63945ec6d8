import pytest

from sandboxrun.errors import PolicyError
from sandboxrun.policy.load import Source, find_policy, parse_policy, read_file, shipped_folder
from tests.support.rules import policy_of


@pytest.mark.parametrize(
    ("text", "message", "hint"),
    [
        ("write:\n  alow: [a]", "p.yaml:3: write: unknown key 'alow'", "did you mean 'allow'"),
        ("hide: [a]\nhide: [b]", "p.yaml:3: 'hide' is repeated", "line 2"),
        ("write:\n  allow:\n  - a\n  - ../x", "p.yaml:5: write.allow[1]: '../x': it leaves", ""),
        ("write: {allow: ['!x']}", "there is no '!'", ""),
        ("write: {allow: [!x a]}", "as a tag", "write.deny"),
        ("write: {allow: ['a\\b']}", "separated by /", ""),
        ("write: {allow: ['*.{js,ts}']}", "braces", ""),
        ("write: {allow: [*.md]}", "p.yaml:2: not valid YAML", "quotes"),
        ("write:\n\tallow: [a]", "p.yaml:3: not valid YAML", "tabs"),
        ("write: [a]", "expected keys with values", ""),
        ("hide: {a: b}", "expected a single value", ""),
        ("home: kep", "'kep' is not valid", "'keep'"),
        ("reveal: ['*.env']", "exact paths", ""),
        ("mounts: [opt]", "starts with /", ""),
        ("network: {allow: ['https://a.test']}", "network.allow[0]", ""),
        ("hide: " + "[" * 100_000, "nesting", ""),
        ("hide: [a]\n---\nhide: [b]", "2 YAML documents", ""),
    ],
    ids=lambda value: value[:30],
)
def test_an_error_names_the_line_and_the_fix(text, message, hint):
    with pytest.raises(PolicyError) as raised:
        policy_of(text)
    assert message in raised.value.message and hint in raised.value.hint


@pytest.mark.parametrize("data", [b"", b"hide: [a]\n", b"version: 2\n", b"version: 1\nhide: [\xe9]\n"])
def test_a_file_that_is_no_policy_is_an_error(data):
    with pytest.raises(PolicyError, match=r"p\.yaml"):
        parse_policy((Source("p.yaml", data),))


@pytest.mark.parametrize(
    "data",
    [
        "\ufeffversion: 1\r\nhide:\r\n  - año\r\n".encode(),
        "version: 1\nhide: año\nmounts:\n".encode(),
        "---\nversion: '1'\nhide: [año]\n...\n".encode("utf-16"),
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(data):
    assert [rule.value for rule in parse_policy([Source("p.yaml", data)]).hide] == ["año"]


def test_a_repository_can_shadow_a_file_name_but_never_a_bare_name(fs):
    fs.add_real_directory(shipped_folder())
    environ, own = {"HOME": "/h"}, "/h/.config/sandboxrun/policies/father.yaml"
    assert find_policy("father.yaml", "/repo", environ) == f"{shipped_folder()}/father.yaml"
    for path in (own, "/repo/father.yaml", "/repo/father"):
        fs.create_file(path)
    assert find_policy("father.yaml", "/repo", environ) == "/repo/father.yaml"
    assert find_policy("father", "/repo", environ) == own
    with pytest.raises(PolicyError) as raised:
        find_policy("fathr", "/repo", environ)
    assert "father.yaml" in raised.value.hint


def test_a_huge_file_is_refused(fs):
    fs.create_file("/p.yaml", contents="#" * (2 << 20))
    with pytest.raises(PolicyError, match="1 MiB"):
        read_file("/p.yaml")
