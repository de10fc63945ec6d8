"""`--report FILE`. Its place is pinned before the run, so that nothing the run lands can redirect it."""

import os
import stat
from contextlib import suppress

from sandboxrun.errors import UsageError
from sandboxrun.fs import stored
from sandboxrun.fs.durable import write_all
from sandboxrun.store.report import Report


class ReportFile:
    def __init__(self, path: str) -> None:
        self._stream = self._folder = -1
        try:
            if os.path.exists(path) and (path.startswith("/dev/") or not stat.S_ISREG(os.stat(path).st_mode)):
                self._stream = os.open(path, os.O_WRONLY | os.O_APPEND)
                return
            folder, self._name = os.path.split(os.path.abspath(path))
            os.makedirs(folder, exist_ok=True)
            self._folder = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            if not os.access(folder, os.W_OK):
                raise PermissionError(0, "its folder is not writable")
        except OSError as error:
            raise UsageError(
                f"cannot write the report to {path}: {error.strerror}", "give --report another path"
            ) from None

    def write(self, report: Report) -> None:
        fd = self._stream
        if fd < 0:
            with suppress(FileNotFoundError):
                os.unlink(self._name, dir_fd=self._folder)
            fd = os.open(self._name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=self._folder)
        write_all(fd, stored.to_json(report).encode() + b"\n")
        if fd != self._stream:
            os.close(fd)
