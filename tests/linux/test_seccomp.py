import ctypes
import ctypes.util
import os
import queue
import signal
from contextlib import closing

import pytest

from sandboxrun.linux import libc, seccomp
from sandboxrun.linux.listener import Call, Listener
from sandboxrun.linux.process import Child
from tests.conftest import skip_unless_ci

NEWER_THAN_SOME_LIBSECCOMP = {"fchmodat2"}


@pytest.mark.parametrize(("column", "architecture"), [(0, b"x86_64"), (1, b"aarch64")])
def test_the_system_call_numbers_are_libseccomps(column, architecture):
    library = ctypes.CDLL(ctypes.util.find_library("seccomp") or skip_unless_ci("libseccomp is not installed"))
    token = library.seccomp_arch_resolve_name(architecture)
    for name, numbers in libc.SYSCALL_NUMBERS.items():
        theirs = library.seccomp_syscall_resolve_name_arch(token, name.encode())
        if theirs >= 0 or name not in NEWER_THAN_SOME_LIBSECCOMP:
            assert numbers[column] == (theirs if theirs >= 0 else None), name


@pytest.mark.parametrize("is_memory_gone", [True, False], ids=["dead", "its pid leads to another process"])
def test_nothing_is_read_for_a_caller_that_no_longer_waits(is_memory_gone):
    path, seen = ctypes.create_string_buffer(b"/no/such/file"), queue.Queue()

    def unlink(send):
        send([seccomp.install(seccomp.assemble([seccomp.Case("unlinkat", seccomp.NOTIFY)]))])
        libc.call("unlinkat", libc.AT_FDCWD, path, 0)

    def handle(call):
        seen.put(call.text(call.arguments[1]))
        os.kill(child.pid, signal.SIGKILL)
        child.reap()
        if not is_memory_gone:  # we have the same text at the same address, since the child was forked from us
            call = Call(call.name, os.getpid(), call.arguments, listener, call._id)
        try:
            seen.put(call.text(call.arguments[1]))
        except OSError as error:
            seen.put(error)

    child = Child(unlink)
    (listener,) = child.descriptors()
    with closing(Listener(listener, ["unlinkat"], {"unlinkat": handle})):
        assert seen.get(timeout=10) == "/no/such/file"
        assert isinstance(seen.get(timeout=10), OSError)
