"""All that observes a running command, through which a live run's changes can be read before it ends."""

import socket
from collections.abc import Set

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.judge.changes import ChangeSet, Touch
from sandboxrun.sandbox.backends import Sandbox
from sandboxrun.sandbox.programs import ProgramRecorder
from sandboxrun.sandbox.supervisor import Supervisor
from sandboxrun.workspace.host_watch import HostWatch
from sandboxrun.workspace.overlay import Workspace
from sandboxrun.workspace.snapshot import WriteOrder, with_write_order
from sandboxrun.workspace.watcher import Watcher


class Observers(Struct, kw_only=True):
    isolation: str
    workspace: Workspace
    sandbox: Sandbox
    supervisor: Supervisor
    watcher: Watcher
    host: HostWatch
    order: WriteOrder
    programs: ProgramRecorder
    union: Set[str]  # the files whose bases were saved as the command found them
    turns: socket.socket | None  # listens for the agent's hooks

    def completed(self, scanned: ChangeSet, touches: tuple[Touch, ...]) -> ChangeSet:
        """Add to the result of a scan what was seen while the command ran."""
        is_order_lost = self.workspace.overlays and self.host.has_missed_changes
        scanned = with_write_order(scanned, None if is_order_lost else self.order.changed_first, self.union)
        findings = (*scanned.findings, *(finding for finding in self.supervisor.findings if finding.action != "warn"))
        lost = "touches that were undone: some events were lost (see fs.inotify in sysctl)"
        gaps = (lost,) if self.watcher.lost_events else ()
        return replace(scanned, touches=touches, findings=tuple(dict.fromkeys(findings)), gaps=gaps)
