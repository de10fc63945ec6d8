import functools
import os
import shutil

import pytest

from sandboxrun.linux import landlock
from sandboxrun.sandbox.bwrap_host import diagnose
from tests.support.box import ROOT, Box

TOOLS = ROOT / ".tools"


@functools.cache
def isolation_problem():
    return diagnose(shutil.which("bwrap"))


def skip_unless_ci(reason):
    """CI must not pass on tests that never ran."""
    (pytest.fail if os.environ.get("SANDBOXRUN_TESTS_MUST_RUN") else pytest.skip)(reason)


@pytest.fixture
def make_box(tmp_path):
    if problem := isolation_problem():
        skip_unless_ci(problem.message)
    return lambda *flags, name="": Box(tmp_path / name, *flags)


@pytest.fixture
def box(make_box):
    return make_box()


@pytest.fixture(params=["overlay", pytest.param("copy", marks=pytest.mark.slow), "landlock"])
def each(make_box, request):
    """A box for each way to run. Landlock works on a copy too, so the quick tests leave out bubblewrap's copy."""
    if request.param != "landlock":
        return make_box("--isolation", "bwrap", "--workspace", request.param)
    if problem := landlock.diagnose():
        skip_unless_ci(problem.message)
    return make_box("--isolation", "landlock")


@pytest.fixture
def tool():
    """The folder that `bin/test` installed a program in."""

    def folder_of(name):
        for folder in (*TOOLS.glob("*/node_modules/.bin"), *TOOLS.glob("*/bin")):
            if (folder / name).exists():
                return str(folder)
        return skip_unless_ci(f"{name} is not installed; run bin/test")

    return folder_of
