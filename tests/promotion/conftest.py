import functools
import os
import tempfile

import pytest

from sandboxrun.fs.tree import remove

from .fixture import Fixture


@pytest.fixture(params=["one filesystem", "two filesystems"])
def homes(request):
    """Folders for the repository and the state. Not under tmp_path, which another user cannot enter."""
    made = [tempfile.mkdtemp(), tempfile.mkdtemp(dir=None if request.param == "one filesystem" else "/dev/shm")]
    assert (os.stat(made[0]).st_dev == os.stat(made[1]).st_dev) == (request.param == "one filesystem")
    yield made
    for home in made:
        remove(home)


@pytest.fixture
def fixture(homes):
    return functools.partial(Fixture, *homes)
