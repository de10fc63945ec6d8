"""The root filesystem that the command sees outside the repository, which is built from a short list of paths."""

import os
from collections.abc import Iterable, Iterator

from sandboxrun.fs.paths import is_within
from sandboxrun.linux.mounts import (
    MARKER,
    RUNTIME_FOLDER,
    SYSTEM_FOLDERS,
    Bind,
    Link,
    Mount,
    Text,
    Tmpfs,
    windows_folders,
)

_ETC = (
    "alternatives", "ld.so.cache", "localtime", "os-release", "protocols", "services", "mime.types", "terminfo",
    "ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "pki/tls/certs", "pki/tls/cert.pem", "pki/ca-trust/extracted",
    "ca-certificates/extracted", "crypto-policies", "fonts", "debian_version",
)  # fmt: skip
_PROCESSORS = "/sys/devices/system/cpu"  # lscpu, and libraries that size their thread pools, read it
TEMPORARY = f"{RUNTIME_FOLDER}/tmp"  # stands for TMPDIR in variables, until a back end without mounts has made it
_COPIED_BYTES = 1 << 17  # copying a small file is cheaper than mounting it


def system_mounts(user: str, home: str, etc: Iterable[str] = ()) -> list[Mount]:
    """Return the mounts of the system's own files, with these further paths below /etc."""
    paths = (*SYSTEM_FOLDERS, _PROCESSORS, *(f"/etc/{name}" for name in (*_ETC, *etc)))
    uid, gid = os.getuid(), os.getgid()
    accounts = f"{user}:x:{uid}:{gid}::{home}:/bin/sh\nnobody:x:65534:65534::/nonexistent:/bin/false\n"
    return [
        *(mount for path in paths for mount in _as_on_host(path)),
        *_java_settings(),
        *(Tmpfs(folder) for folder in windows_folders() if is_within(folder, "/usr")),
        Text(os.fsencode(accounts), "/etc/passwd"),
        Text(os.fsencode(f"{user}:x:{gid}:\nnogroup:x:65534:\n"), "/etc/group"),
        Text(b"127.0.0.1 localhost sandbox\n::1 localhost\n", "/etc/hosts"),
        Text(b"", MARKER),
        Tmpfs("/tmp"),
        Tmpfs("/var/tmp"),
    ]


def masks(mounts: Iterable[Mount], private: Iterable[str]) -> list[Mount]:
    """Return mounts that hide each of the `private` real paths that one of the read-only mounts would show."""
    found: list[Mount] = []
    paths = list(private)
    for mount in mounts:
        if isinstance(mount, Bind) and not mount.writable:
            source = os.path.realpath(mount.source)
            for path in paths:
                if is_within(path, source) and os.path.exists(path):
                    target = mount.target + path.removeprefix(source)
                    found.append(Tmpfs(target) if os.path.isdir(path) else Bind("/dev/null", target))
    return found


def in_mount_order(mounts: Iterable[Mount]) -> tuple[Mount, ...]:
    """Sort mounts with outer paths first. The later of two at one path wins; links already shown are dropped."""
    by_target = {mount.target: mount for mount in mounts}
    shown = [m.target for m in by_target.values() if isinstance(m, Link) or (isinstance(m, Bind) and not m.writable)]
    needed = (
        mount
        for mount in by_target.values()
        if not (isinstance(mount, Link) and any(mount.target.startswith(folder + "/") for folder in shown))
    )
    return tuple(sorted(needed, key=lambda mount: mount.target.count("/")))


def _java_settings() -> Iterator[Mount]:
    """Yield mounts for /etc/java*, which a distribution's Java links to and cannot start without."""
    for name in os.listdir("/etc") if os.path.isdir("/usr/lib/jvm") else ():
        if name.startswith("java") and os.path.isdir(folder := f"/etc/{name}"):
            yield from _as_on_host(folder)
            yield from masks([Bind(folder, folder)], [f"{folder}/management/jmxremote.password"])


def _as_on_host(path: str) -> Iterator[Mount]:
    if not os.access(path, os.R_OK):
        return
    if os.path.islink(path) and (target := os.path.realpath(path)).startswith("/usr/"):
        yield Link(target, path)
    elif os.path.isfile(path) and os.path.getsize(path) <= _COPIED_BYTES:
        with open(path, "rb") as file:
            yield Text(file.read(), path)
    else:
        yield Bind(path, path)
