"""A repository with more folders than are watched from the start gets the verdicts of a small one."""

import pytest

from tests.support.box import NARROW

FAR = "src/z/far"  # it lies deeper than the folders that are watched from the start


@pytest.fixture
def large(box):
    box.sh("cd src; mkdir $(seq 310)")
    box.write({f"{FAR}/file": "text\n"})
    return box


def python(code):
    return ["python3", "-c", f"import os, time; os.chdir('{FAR}'); {code}"]


@pytest.mark.parametrize(
    ("code", "blamed"),
    [
        ("open('brief', 'w'); os.unlink('brief')", "brief"),
        ("os.mkdir('brief'); os.rmdir('brief')", "brief"),
        ("open('file', 'a').write('x'); os.truncate('file', 5)", "file"),
        ("os.chmod('file', 0o600); os.chmod('file', 0o644)", "file"),
        ("os.rename('file', 'other'); os.rename('other', 'file')", "file"),
        ("os.unlink('file'); open('file', 'w').write('text\\n')", "file"),
    ],
)
def test_a_write_that_is_undone_at_once_is_refused_by_its_name(large, code, blamed):
    assert large.stays_out(python(code), NARROW).blamed[f"{FAR}/{blamed}"] == "write.allow"


@pytest.mark.parametrize(
    "code",
    [
        "open('../../../bots/a', 'w'); os.utime('file'); time.sleep(0.005); open('file').read()",
        "open('file', 'r+').read()",
        "open('brief.log', 'w'); os.unlink('brief.log')",
        "open('draft', 'w'); os.rename('draft', '../../../bots/saved')",
    ],
)
def test_what_is_no_forbidden_write_passes(large, code):
    large.lands(python(code), NARROW)
