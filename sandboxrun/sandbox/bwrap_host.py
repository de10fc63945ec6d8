"""The isolation that we ask of bubblewrap, and the diagnosis, with the narrowest fix, when a machine refuses it."""

import errno
import os
import stat

from sandboxrun import log
from sandboxrun.errors import NoIsolation
from sandboxrun.fs.host import head
from sandboxrun.linux import seccomp
from sandboxrun.linux.libc import memory_file
from sandboxrun.linux.mounts import enter_own_mounts, mounted_filesystems, prepare_for_bwrap
from sandboxrun.linux.process import Child, ChildFailed, Send, prepare_exec
lazy from sandboxrun.linux import landlock

AF_VSOCK = 40
ISOLATION = (
    *("--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
    *("--cap-drop", "ALL", "--die-with-parent", "--new-session", "--hostname", "sandbox"),
    *("--proc", "/proc", "--dev", "/dev"),
)
# A vsock leads out of any network namespace to the hypervisor, which under WSL is Windows.
FILTER = (*seccomp.BASELINE, seccomp.Case("socket", seccomp.fail(errno.EACCES), (0, AF_VSOCK)))
_INSTALL = "install bubblewrap 0.6 or later, such as with `apt install bubblewrap`"
_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")


def needs_probe(*, has_overlay: bool) -> bool:
    """Tell whether to test bubblewrap first, so that its error message stays off the command's stderr.

    Mounting an overlay already proves that user namespaces work.
    """
    if any(point.startswith("/proc/") and "binfmt_misc" not in point for point in mounted_filesystems()):
        return True
    return not has_overlay and _failure(Child(lambda _: enter_own_mounts())) is not None


def diagnose(program: str | None) -> NoIsolation | None:
    """Run bubblewrap once, and return the reason why it cannot work here, if there is one."""
    if program is None:
        return NoIsolation("bubblewrap is not installed", _INSTALL)
    argv = ["bwrap", "--ro-bind", "/", "/", *ISOLATION, "--perms", "0700", "--tmpfs", "/dev/shm", "/bin/sh", "-c", ":"]
    with memory_file() as output:

        def attempt(_: Send) -> None:
            prepare_for_bwrap(())
            prepare_exec((output.fileno(),) * 3, ())
            os.execve(program, argv, {})

        failure = _failure(Child(attempt))
        first_line = os.fsdecode(os.pread(output.fileno(), 1000, 0)).strip().partition("\n")[0]
    if not failure:
        return None
    return refusal(program, first_line or str(failure), has_started=bool(failure.stage))


def refusal(program: str, cause: str, *, has_started: bool = True) -> NoIsolation:
    # Newer versions of bubblewrap add advice of their own, which is to open namespaces to every program.
    cause = cause.partition(". See <")[0].partition(". On e.g.")[0]
    cause = cause.replace(os.strerror(errno.ENOSPC), "no more namespaces are allowed")  # what unshare means by it
    return NoIsolation(cause, _hint_for(program, cause) if has_started else _INSTALL)


def apparmor_profile(program: str) -> str | None:
    """Return a profile that lets only this program make user namespaces, or None if AppArmor is not in the way."""
    path = os.path.realpath(program)
    is_restricted = head("/proc/sys/kernel/apparmor_restrict_unprivileged_userns", 1) == b"1"
    if not is_restricted or any(map(os.path.exists, _CONTAINER_FILES)):
        return None
    # A profile for a path that its user can write would free any program.
    path = path if path in ("/usr/bin/bwrap", "/usr/local/bin/bwrap") else "/usr/bin/bwrap"
    return f"abi <abi/4.0>,\nprofile bwrap {path} flags=(unconfined) {{\n  userns,\n}}"


def _failure(child: Child) -> ChildFailed | None:
    try:
        child.receive()
    except ChildFailed as failure:
        return failure
    return ChildFailed("bubblewrap", f"it ended with {code}") if (code := child.reap()) else None


def _hint_for(program: str, cause: str) -> str:
    if "option" in cause:
        return _INSTALL
    is_setuid = False
    with log.best_effort("see whether bubblewrap is setuid"):
        is_setuid = bool(os.geteuid() and os.stat(program).st_mode & stat.S_ISUID)
    if "mount proc" not in cause and not is_setuid and apparmor_profile(program):
        return "AppArmor withholds user namespaces: `sandboxrun doctor` prints a profile that frees bubblewrap alone"
    if problem := landlock.diagnose():
        return f"allow user namespaces, or make Landlock work: {problem.hint}"
    if "mount proc" in cause:
        return "parts of /proc are covered, as in a container, so no fresh one can be mounted: use --isolation landlock"
    if is_setuid:
        return "a setuid bubblewrap needs user namespaces too, for the proxy's sake: use --isolation landlock"
    return "use --isolation landlock, which needs no namespaces"
