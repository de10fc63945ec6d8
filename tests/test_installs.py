"""The package as users install it: outside the checkout, and with the oldest libraries it allows."""

import subprocess
import sys

import pytest

from tests.support.box import ROOT

pytestmark = pytest.mark.slow


def test_an_installed_wheel_runs_the_demo_and_the_self_test(box, tool):
    uv, venv = f"{tool('uv')}/uv", box.root / "venv"
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, venv], check=True)
    subprocess.run(
        [uv, "pip", "install", "--quiet", "--python", venv, "--resolution", "lowest-direct", ROOT], check=True
    )
    box.launcher = [f"{venv}/bin/sandboxrun"]
    shown = box.sh(f"SANDBOXRUN={box.launcher[0]} {ROOT}/bin/demo 2>&1")
    assert (
        "agents/weather/config.yaml:name: weather" in shown and "refused" in shown and "README.md:edited" not in shown
    )
    for backend in box.cli("doctor", "--self-test", "--json").json["backends"]:
        assert backend["self_test"] and all(backend["self_test"].values()), backend
