"""What bubblewrap is asked for, and whether this machine lets it. Every cause comes with its narrowest fix."""

import errno
import os
import stat
from contextlib import suppress

from sandboxrun.errors import NoIsolation
from sandboxrun.fs.host import head
from sandboxrun.linux import seccomp
from sandboxrun.linux.libc import memory_file
from sandboxrun.linux.mounts import NEWUSER, enter_own_mounts, mounted_filesystems, prepare_for_bwrap
from sandboxrun.linux.process import Child, ChildFailed, Send, prepare_exec

ISOLATION = (
    *("--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
    *("--cap-drop", "ALL", "--die-with-parent", "--new-session", "--hostname", "sandbox"),
    *("--proc", "/proc", "--dev", "/dev"),
)
_NEW_USER = (0, NEWUSER, NEWUSER)
_AF_VSOCK = 40
FILTER = (
    *seccomp.BASELINE,
    # bubblewrap has --disable-userns only from 0.8. A filter cannot read the flags of clone3; libc then uses clone.
    *(seccomp.Case(call, seccomp.fail(errno.EPERM), _NEW_USER) for call in ("unshare", "clone")),
    seccomp.Case("clone3", seccomp.fail(errno.ENOSYS)),
    # A vsock leads out of any network namespace to the hypervisor: under WSL, to Windows. io_uring could open one too.
    seccomp.Case("socket", seccomp.fail(errno.EACCES), (0, _AF_VSOCK)),
    seccomp.Case("io_uring_setup", seccomp.fail(errno.ENOSYS)),
)
_INSTALL = "install bubblewrap 0.6 or later, such as with `apt install bubblewrap`"
_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv")


def needs_trial_run(*, has_overlay: bool) -> bool:
    """Whether to try bubblewrap out first, so that its complaint stays off the command's stderr.

    Mounting an overlay is itself the proof that user namespaces work.
    """
    if any(point.startswith("/proc/") and "binfmt_misc" not in point for point in mounted_filesystems()):
        return True
    return not has_overlay and _failure(Child(lambda _: enter_own_mounts())) is not None


def diagnose(program: str | None) -> NoIsolation | None:
    """Why bubblewrap cannot work here, found by trying it."""
    if program is None:
        return NoIsolation("bubblewrap is not installed", _INSTALL)
    argv = ["bwrap", "--ro-bind", "/", "/", *ISOLATION, "--perms", "0700", "--tmpfs", "/dev/shm", "/bin/sh", "-c", ":"]
    with memory_file() as output:

        def attempt(_: Send) -> None:
            prepare_for_bwrap(())
            prepare_exec((output.fileno(),) * 3, ())
            os.execve(program, argv, {})

        failure = _failure(Child(attempt))
        said = os.fsdecode(os.pread(output.fileno(), 1000, 0)).strip().partition("\n")[0]
    return refusal(program, said or str(failure), has_started=bool(failure.stage)) if failure else None


def _failure(child: Child) -> ChildFailed | None:
    try:
        child.receive()
    except ChildFailed as failure:
        return failure
    return ChildFailed("bubblewrap", f"it ended with {code}") if (code := child.reap()) else None


def refusal(program: str, cause: str, *, has_started: bool = True) -> NoIsolation:
    # Newer versions of bubblewrap add advice of their own, which is to open namespaces to every program.
    cause = cause.partition(". See <")[0].partition(". On e.g.")[0]
    cause = cause.replace(os.strerror(errno.ENOSPC), "no more namespaces are allowed")  # what unshare means by it
    return NoIsolation(cause, _fix(program, cause) if has_started else _INSTALL)


def _fix(program: str, cause: str) -> str:
    if "option" in cause:
        return _INSTALL
    if "mount proc" in cause:
        return "parts of /proc are covered, as in a container, so no fresh one can be mounted: use --isolation landlock"
    with suppress(OSError):
        if os.geteuid() and os.stat(program).st_mode & stat.S_ISUID:
            return "a setuid bubblewrap needs user namespaces too, for the proxy's sake: use --isolation landlock"
    if any(map(os.path.exists, _CONTAINER_MARKS)):
        return "use --isolation landlock, which needs no change to the container"
    if apparmor_profile(program):
        return "AppArmor withholds user namespaces: `sandboxrun doctor` prints a profile that frees bubblewrap alone"
    return "use --isolation landlock, which needs no namespaces"


def apparmor_profile(program: str) -> str | None:
    """A profile that lets this one program make user namespaces, where AppArmor withholds them."""
    path = os.path.realpath(program)
    is_restricted = head("/proc/sys/kernel/apparmor_restrict_unprivileged_userns", 1) == b"1"
    if not is_restricted or any(map(os.path.exists, _CONTAINER_MARKS)):
        return None
    # A profile for a path that its user can write would free any program.
    path = path if path in ("/usr/bin/bwrap", "/usr/local/bin/bwrap") else "/usr/bin/bwrap"
    return f"abi <abi/4.0>,\nprofile bwrap {path} flags=(unconfined) {{\n  userns,\n}}"
