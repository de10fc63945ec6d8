"""Judging hostile files in a process of their own, since nothing can interrupt a regular expression in a thread."""

import json
import os
import signal
from collections.abc import Callable, Iterable, Sequence

from sandboxrun.fs.durable import write_all
from sandboxrun.judge.checks.reading import Unreadable

CPU_SECONDS = 3  # for each file


def faults_of(paths: Sequence[str], judge: Callable[[str], Iterable[str]]) -> list[tuple[str, str]]:
    """Each path with each of its faults. A file that takes too long is a fault, and ends the judging."""
    if not paths:
        return []
    with open(os.memfd_create("faults"), "rb") as answers:
        if (child := os.fork()) == 0:
            try:
                _answer(paths, judge, answers.fileno())
            finally:
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        answers.seek(0)
        found = [json.loads(line) for line in answers if line.endswith(b"\n")]
    if len(found) < len(paths):
        is_slow = os.waitstatus_to_exitcode(status) == -signal.SIGPROF
        found.append([f"judging it took more than {CPU_SECONDS}s" if is_slow else "it could not be judged"])
    return [(path, fault) for path, faults in zip(paths, found, strict=False) for fault in faults]


def _answer(paths: Sequence[str], judge: Callable[[str], Iterable[str]], answers: int) -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGPROF})
    for path in paths:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            faults = list(dict.fromkeys(judge(path)))
        except Unreadable as error:
            faults = [str(error)]
        write_all(answers, json.dumps(faults).encode() + b"\n")
