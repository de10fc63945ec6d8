"""The package as users install it: outside the checkout, on each Python, and with the oldest libraries it allows."""

import os
import subprocess

import pytest

from tests.support.box import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("python", "resolution"),
    [
        ("/usr/bin/python3", "lowest-direct"),
        ("python3.12", "highest"),
        ("python3.13", "highest"),
        ("python3.14", "highest"),
    ],
)
def test_an_installed_wheel_runs_the_demo_and_the_self_test(box, tool, python, resolution):
    uv, venv = f"{tool('uv')}/uv", box.root / "venv"
    interpreter = python if os.path.isabs(python) else f"{tool(python)}/{python}"
    subprocess.run([uv, "venv", "--quiet", "--python", interpreter, venv], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", venv, "--resolution", resolution, ROOT], check=True)
    box.launcher = [f"{venv}/bin/sandboxrun"]
    shown = box.sh(f"SANDBOXRUN={box.launcher[0]} {ROOT}/bin/demo 2>&1")
    assert (
        "agents/weather/config.yaml:name: weather" in shown and "refused" in shown and "README.md:edited" not in shown
    )
    for backend in box.cli("doctor", "--self-test", "--json").json["backends"]:
        assert backend["self_test"] and all(backend["self_test"].values()), backend
