"""Run a command on a private view of a repository, and land its changes only if the policy allows them."""

lazy from sandboxrun.api import LiveRun, Result, run, run_async, start
lazy from sandboxrun.errors import SandboxrunError
lazy from sandboxrun.judge.findings import Finding

__all__ = ["Finding", "LiveRun", "Result", "SandboxrunError", "run", "run_async", "start"]
