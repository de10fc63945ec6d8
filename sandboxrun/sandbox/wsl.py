"""What WSL2 shows of Windows."""

import os

from sandboxrun.sandbox.namespaces import mounted_filesystems


def windows_folders() -> tuple[str, ...]:
    """Drives, wherever they are mounted, and the driver store under /usr."""
    if "microsoft" not in os.uname().release:
        return ()
    return tuple(point for point, kind in mounted_filesystems().items() if kind in ("9p", "drvfs", "virtiofs"))
