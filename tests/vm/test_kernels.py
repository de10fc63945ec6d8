"""The containment tests and the self-test on real kernels, as an ordinary user."""

import sys

import pytest

from tests.support.box import ROOT
from tests.vm.guest import SHARED

pytestmark = pytest.mark.vm

SELF_TEST = f"{sys.executable} -I -m sandboxrun doctor --self-test"
VOLUMES = " ".join(f"-v {folder}:{folder}:ro" for folder in SHARED)
# The container has podman's default seccomp profile and masked paths, and the guest's /usr for an image.
PODMAN = f"""
mkdir -p /image/tmp /image/home/user /etc/containers
cp -a /bin /sbin /lib /lib64 /etc /image; chmod 1777 /image/tmp; chown user: /image/home/user
in_container() {{
    podman --storage-driver vfs --cgroup-manager cgroupfs --events-backend none run --rm --network none \\
        --user 1000:1000 {VOLUMES} -v /share:/share -w {ROOT} -e LANG --rootfs /image "$@"
}}
in_container grep -x 'Seccomp:.2' /proc/self/status
"""


def test_with_namespaces(passes):
    passes(f"as_user $PYTEST tests/sandbox/test_containment.py tests/sandbox/test_landlock.py\nas_user {SELF_TEST}")


def test_without_namespaces(passes):
    refuse = "echo 0 > /proc/sys/user/max_user_namespaces"
    passes(f"{refuse}\nas_user $PYTEST tests/vm/inside/test_fallback.py\nas_user {SELF_TEST}")


def test_in_podman(passes):
    passes(f"{PODMAN}\nin_container $PYTEST tests/vm/inside/test_fallback.py\nin_container {SELF_TEST}")
