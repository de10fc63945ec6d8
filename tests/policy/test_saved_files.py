"""Files as people save them give the same result as clean ones, or a message that names the cause."""

import pytest

from sandboxrun.checks.reading import Unreadable, documents_of
from sandboxrun.errors import PolicyError
from sandboxrun.policy.document import read_document
from sandboxrun.policy.keys import Rule
from sandboxrun.policy.patterns import DenyPatterns
from sandboxrun.policy.schema import PolicyFile
from sandboxrun.secrets.variables import env_entries, parse_env
from tests.support.box import SECRET, WIDE

ONE, TWO = "caf\xe9", "cafe\u0301"
saved = pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-32", "\n")]
)
accents = pytest.mark.parametrize(("typed", "stored"), [(ONE, TWO), (TWO, ONE)])


@saved
def test_each_format(encoding, newline):
    def save(text):
        return text.replace("\n", newline).encode(encoding)

    assert read_document(save("version: 1\nhide:\taño/\n"), "p", PolicyFile)[0]["hide"] == ("año/",)
    assert parse_env(save("export\tA = 'año 1' # note\n\ufeffB=\"x\ny\"\n")).entries == [("A", "año 1"), ("B", "x\ny")]
    files = {"yaml": "a: ñ\n", "json": '{\n\t"a": "ñ"}', "toml": '\ta = "ñ"\n', "md": "---\na: ñ\n---\n"}
    for ending, text in files.items():
        assert documents_of(f"f.{ending}", save(text)) == [{"a": "ñ"}]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("hide: a/, b/", "several values"),
        ("hide: a/ b/", "several values"),
        ("hide: [\u201ca/\u201d]", "curly"),
        ("write:\xa0\n  allow: a/", "no-break"),
        ("write:\n\tallow: a/", "tabs"),
        ("```", "fence"),
        ("hide: a\udcf1o", "p:2: this is not UTF-8"),
        ("checks:\n- files: a\n  forbid:\n    shell:", "no value"),
    ],
)
def test_a_policy_error_names_the_cause(text, cause):
    with pytest.raises(PolicyError) as caught:
        read_document(f"version: 1\n{text}\n".encode(errors="surrogateescape"), "p", PolicyFile)
    assert cause in caught.value.message + caught.value.hint


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [("a.yaml", "a:\n\tb: 1", "tabs"), ("a.json", "[1,]", "comma"), ("a.toml", "a =\xa01", "no-break")],
)
def test_a_checked_file_error_names_the_cause(name, text, cause):
    with pytest.raises(Unreadable, match=cause):
        documents_of(name, text.encode())


@pytest.mark.parametrize("line", ['TOKEN="%s', "set TOKEN=%s", "TOKEN: %s", "TOKEN=\u201c%s\u201d", "TOKEN='%s';"])
def test_a_secret_in_a_line_that_is_not_quite_right_is_known(line):
    assert ("TOKEN", SECRET) in env_entries((line % SECRET).encode())


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_a_secret_saved_by_powershell_does_not_land(box, encoding):
    box.write({".env": f"TOKEN={SECRET}\r\n".encode(encoding)})
    assert "bots/a" in box.stays_out("cat > bots/a", stdin=SECRET).blamed


def test_curly_quotes_in_an_env_file_are_an_error(box):
    box.write({"vars": "A=1\n\nUSERS=\u201cana\u201d\n"}, box.root)
    result = box.stays_out("true", code=125, flags=["--env-file", "../vars"])
    assert "vars:3" in result.err and "curly" in result.err


@accents
def test_a_forbidding_pattern_takes_either_accent(typed, stored):
    rules = DenyPatterns([Rule("hide", f"/{typed}/a")])
    assert rules.match(f"{stored}/a") and rules.reaches(stored) and not rules.match("cafe/a")


@accents
def test_a_check_takes_either_accent(box, typed, stored):
    policy = f"{WIDE}checks:\n- {{files: {typed}/a.yaml, forbid: {{{typed}: {typed}}}, require_text: {typed}}}\n"
    box.stays_out(f"mkdir {stored}; echo '{stored}: {stored}' > {stored}/a.yaml", policy)
    box.lands(f"mkdir {stored}; echo '{stored}: 1' > {stored}/a.yaml", policy)
