"""Run a command on a private view of a repository, and land its changes only if the policy allows them."""

TYPE_CHECKING = False  # so that importing this loads nothing, not even typing
if TYPE_CHECKING:
    from sandboxrun.api import LiveRun, Result, run, run_async, start
    from sandboxrun.errors import SandboxrunError
    from sandboxrun.judge.findings import Finding

__all__ = ["Finding", "LiveRun", "Result", "SandboxrunError", "run", "run_async", "start"]
_HOMES = {"Finding": "judge.findings", "SandboxrunError": "errors"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'sandboxrun' has no attribute {name!r}")
    return getattr(__import__(f"sandboxrun.{_HOMES.get(name, 'api')}", fromlist=[name]), name)
