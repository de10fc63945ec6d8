"""The release's own code, taken from git's history, so that it can write state for the current code to read."""

import copy
import subprocess

import pytest

from tests.conftest import skip_unless_ci
from tests.support.box import ROOT

RELEASE = "2f0730d"
VENV = ROOT / ".tools/release"


def launcher(folder, code):
    return [f"{VENV}/bin/python", "-I", "-c", f"import sys; sys.path.insert(0, {str(folder)!r})\n{code}"]


@pytest.fixture(scope="session")
def release_folder(tmp_path_factory):
    """The release sets itself up, with its own libraries and the system's Python. It does not run on 3.14 or later."""
    command = ["git", "archive", RELEASE, "bin", "policies", "requirements.lock", "sandboxrun"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        skip_unless_ci(f"git cannot read the release {RELEASE}; run git fetch --unshallow ({archive.stderr.decode()})")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    subprocess.run([folder / "bin/setup", VENV, "requirements.lock"], check=True)
    where = launcher(folder, "import sandboxrun.cli.main as main; print(main.__file__)")
    assert subprocess.check_output(where, env={}, text=True) == f"{folder}/sandboxrun/cli/main.py\n"
    return folder


@pytest.fixture
def release(release_folder):
    """Gives a box with the same folders that starts the release, after it has run the Python code in `patch`."""

    def twin_of(box, patch=""):
        twin = copy.copy(box)
        twin.launcher = launcher(release_folder, f"{patch}\nimport sandboxrun.__main__")
        return twin

    return twin_of


@pytest.fixture
def old(box, release):
    """This is `box`, but it starts the release."""
    return release(box)
