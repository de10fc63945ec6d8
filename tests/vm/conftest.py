import sys
from xml.etree import ElementTree

import pytest

from tests.vm import guest

PYTEST = f"{sys.executable} -m pytest -q --tb=short -p no:cacheprovider -p no:xdist -p no:hypothesispytest"


@pytest.fixture(params=guest.KERNELS, ids="{}.x".format)  # so that `-k 6.1.x` does not choose 6.12
def kernel(request):
    if missing := guest.missing_packages():
        pytest.exit(f"these tests need Debian 12, and: apt-get install --no-install-recommends {' '.join(missing)}", 1)
    return request.param


@pytest.fixture
def passes(kernel, tmp_path):
    """Run a script that calls `$PYTEST` once in a guest. Every test that it selects must run there, and pass."""

    def run(script):
        variable = f"PYTEST='{PYTEST} --junitxml=/share/tests.xml'"
        print(guest.run(kernel, f"{variable}\nuname -r\n{script}", tmp_path / "share", timeout=1800))
        counts = ElementTree.parse(tmp_path / "share/tests.xml").find("testsuite").attrib
        assert int(counts["tests"]) and counts["skipped"] == counts["failures"] == counts["errors"] == "0"

    return run
