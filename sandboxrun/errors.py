"""The errors that users see. Each has a cause, a hint that says what to do, and an exit code."""


class SandboxrunError(Exception):
    """A failure that is shown as one line of cause and one line of advice."""

    exit_code = 125

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint


class UsageError(SandboxrunError):
    """The caller asked for something that cannot be done."""


class PolicyError(SandboxrunError):
    """A policy file is missing or wrong."""


class HostError(SandboxrunError):
    """This machine cannot give what the run needs."""


class NoIsolation(HostError):
    """A back end cannot work on this machine. The command has not started, so another back end may be tried."""

    def __init__(self, cause: str, hint: str) -> None:
        super().__init__(f"no isolation: {cause}", hint)
        self.cause = cause


class OverlayRefused(HostError):
    """This machine cannot mount the overlay. A copy of the repository may still work."""


class MountGone(HostError):
    """A file vanished before it could be mounted, as git's packs do in a `git gc`. The command has not started."""


class DiskFull(HostError):
    """The state folder has no room for a record."""


class Damaged(HostError):
    """A stored file cannot be read."""


class DamagedJournal(Damaged):
    """The record of an interrupted promotion cannot be read. `run` is the id of its run, if that much is left."""

    def __init__(self, message: str, hint: str, run: str | None) -> None:
        super().__init__(message, hint)
        self.run = run


class Denied(SandboxrunError):
    """The command may not start, although it is no run that could be reported as denied."""

    exit_code = 123


class CommandNotRunnable(SandboxrunError):
    exit_code = 126


class CommandNotFound(CommandNotRunnable):
    exit_code = 127


class Interrupted(SystemExit):
    """A signal arrived while no command was running to receive it."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


def as_user_error(error: SandboxrunError | OSError) -> SandboxrunError:
    """Give an error of the operating system a hint, so that it can be shown like one of ours."""
    if isinstance(error, SandboxrunError):
        return error
    cause = f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error)
    return HostError(cause, "check free space and permissions, in the repository and the state folder")
