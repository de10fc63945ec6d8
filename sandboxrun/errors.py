"""What went wrong, whose fault it is, and what to do about it."""


class SandboxrunError(Exception):
    """A failure that users see as one line of cause and one of advice."""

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
    """This back end cannot work here. The command has not started, and another back end might do."""


class CommandNotRunnable(SandboxrunError):
    exit_code = 126


class CommandNotFound(SandboxrunError):
    exit_code = 127


def explained(error: SandboxrunError | OSError) -> SandboxrunError:
    if isinstance(error, SandboxrunError):
        return error
    cause = f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error)
    return HostError(cause, "check free space and permissions, in the repository and the state folder")
