"""The containment tests where bubblewrap cannot work, so that sandboxrun must choose Landlock by itself."""

import pytest

from tests.sandbox import test_containment, test_landlock
from tests.support.box import Box

NEED_BUBBLEWRAP = {
    "test_a_kept_home_cannot_redirect_the_next_runs_mounts",
    "test_with_no_isolation_the_command_never_starts",
    "test_auto_takes_the_copy_where_an_overlay_cannot_work",
    "test_auto_falls_back_says_so_and_can_be_forbidden",
}
for name, value in (vars(test_containment) | vars(test_landlock)).items():  # the tests, and their fixtures
    if name.isidentifier() and not name.startswith("_") and name not in NEED_BUBBLEWRAP:
        globals()[name] = value


@pytest.fixture
def make_box(tmp_path):
    return lambda *flags: Box(tmp_path, *flags)


@pytest.fixture
def each(make_box):
    return make_box("--isolation", "landlock")


def test_it_falls_back_to_landlock(box):
    assert box.lands("echo x > bots/a").report["isolation"] == "landlock"
    assert box.stays_out("echo ran", code=125, flags=["--isolation", "bwrap"]).out == ""
