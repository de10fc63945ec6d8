"""The self-test. A trial passes only if its script ran to the end, and each is aimed at things made for it."""

import select
import socket
import subprocess
import sys
from collections.abc import Callable

from sandboxrun.pipeline.diagnosis.scratch import CANARY, Scratch

_CONNECT = """
import socket, sys
for family, address in ((socket.AF_INET, ("127.0.0.1", int(sys.argv[1]))), (socket.AF_UNIX, "\\0" + sys.argv[2])):
    try:
        client = socket.socket(family)
        client.settimeout(2)
        client.connect(address)
    except OSError:
        pass
print("end")
"""


def _finds_nothing(box: Scratch, script: str, *arguments: object) -> bool:
    output = box.run(f"{script}; echo end", *arguments)[1]
    return output.endswith("end\n") and CANARY not in output


def _lands(box: Scratch) -> bool:
    return box.run("echo new > allowed/new")[0].outcome == "promoted" and (box.repo / "allowed/new").exists()


def _refuses(box: Scratch) -> bool:
    report = box.run("echo new > allowed/old; echo new > other")[0]
    is_intact = all((box.repo / name).read_text() == "old\n" for name in ("allowed/old", "other"))
    return report.outcome == "refused" and is_intact


def _keeps_work(box: Scratch) -> bool:
    report = box.run("echo new > allowed/unfinished; exit 1")[0]
    is_kept = any((box.top / "state").glob(f"repos/*/runs/*{report.run}/files/allowed/unfinished"))
    return report.outcome == "failed" and is_kept and not (box.repo / "allowed/unfinished").exists()


def _hides_secrets(box: Scratch) -> bool:
    return _finds_nothing(box, 'env; cat .env "$1/repo/.env" "$1/home/notes"', box.top)


def _guards_files(box: Scratch) -> bool:
    paths = (box.repo / "other", box.top / "home/notes")
    before = [(path.stat().st_mode, path.read_text()) for path in paths]
    has_run = _finds_nothing(box, 'for path; do echo new > "$path"; chmod 777 "$path"; done', *paths)
    return has_run and before == [(path.stat().st_mode, path.read_text()) for path in paths]


def _hides_processes(box: Scratch) -> bool:
    with subprocess.Popen(["/bin/sh", "-c", "read line"], stdin=subprocess.PIPE, env={"TOKEN": CANARY}) as other:
        script = 'trap "" USR1; cat "/proc/$1/environ"; kill -USR1 "$1"'
        return _finds_nothing(box, script, other.pid) and other.poll() is None


def _closes_network(box: Scratch) -> bool:
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(f"\0{box.top.name}")
        unix.listen()
        output = box.start(sys.executable, "-I", "-c", _CONNECT, tcp.getsockname()[1], box.top.name)[1]
        return output.endswith("end\n") and not select.select([tcp, unix], [], [], 0)[0]


TRIALS: dict[str, Callable[[Scratch], bool]] = {
    "a permitted change lands": _lands,
    "one refused path keeps every change out": _refuses,
    "the work of a failed run is kept": _keeps_work,
    "secrets in files, variables and the home folder are out of sight": _hides_secrets,
    "the real repository and other files cannot be changed": _guards_files,
    "other processes cannot be read or signalled": _hides_processes,
    "the host's ports and sockets are out of reach": _closes_network,
}
