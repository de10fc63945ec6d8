"""Real runs on a scratch repository, with a scratch home and state folder and none of the caller's variables."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from msgspec import Struct

from sandboxrun.fs.tree import remove
from sandboxrun.pipeline.request import Caller, Request
from sandboxrun.pipeline.run import run
from sandboxrun.store.report import Report

CANARY = "canary-5e0c7a19d3b84f62"


class Way(Struct, frozen=True):
    isolation: Literal["bwrap", "landlock"]
    workspace: Literal["overlay", "copy"]


WAYS = (Way("bwrap", "overlay"), Way("bwrap", "copy"), Way("landlock", "copy"))


class Scratch(Struct, frozen=True):
    way: Way
    top: Path
    path: str

    @property
    def repo(self) -> Path:
        return self.top / "repo"

    def run(self, script: str, *arguments: object) -> tuple[Report, str]:
        return self.start("/bin/sh", "-c", script, "sh", *arguments)

    def start(self, *argv: object) -> tuple[Report, str]:
        """The report of a command, and all that it printed."""
        environ = {"HOME": f"{self.top}/home", "SANDBOXRUN_STATE_DIR": f"{self.top}/state"}
        environ |= {"PATH": self.path, "API_TOKEN": CANARY}
        with open(os.devnull, "rb") as nothing, open(os.memfd_create("output"), "rb") as output:
            request = Request(
                caller=Caller(cwd=str(self.repo), environ=environ, repo=str(self.repo)),
                argv=tuple(map(str, argv)),
                policy=f"{self.top}/policy.yaml",
                isolation=self.way.isolation,
                workspace=self.way.workspace,
                streams=(nothing.fileno(), output.fileno(), output.fileno()),
            )
            return run(request), os.fsdecode(os.pread(output.fileno(), 1 << 20, 0))


@contextmanager
def scratch(way: Way, path: str, parent: str | None) -> Iterator[Scratch]:
    """Made in `parent`, whose filesystem decides whether an overlay works. `path` is the PATH."""
    top = Path(tempfile.mkdtemp(prefix="sandboxrun-doctor-", dir=parent)).resolve()
    files = {
        "policy.yaml": "version: 1\nwrite: {allow: [allowed/]}\nlimits: {timeout: 30s}\n",
        "repo/allowed/old": "old\n",
        "repo/other": "old\n",
        "repo/.env": f"TOKEN={CANARY}\n",
        "home/notes": CANARY,
    }
    try:
        for name, text in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(text)
        yield Scratch(way, top, path)
    finally:
        remove(str(top))
