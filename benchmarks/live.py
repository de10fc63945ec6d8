"""Landing by turn in a repository of 100,000 files: each turn's time, the pause of the command, and idle CPU."""

import re
import statistics
import subprocess
import sys
import time

import psutil
from bench import SANDBOXRUN, bench

TURNS = 200
PROFILE = "version: 1\nturns: {signals_start: true, to_person: {person: '${text}'}}\n"
# Each turn edits five files and creates five, and uses git as agents do. It prints the microseconds of its end signal.
AGENT = """#!/bin/bash
echo ready
while read -r turn; do
    bash "$SANDBOXRUN_TURN_HOOK" start < /dev/null
    git log -1 > /dev/null
    files=(FOLDERS)
    for number in 0 1 2 3 4; do
        echo "# $turn" >> "${files[turn]}/f$number.py"
        echo "# $turn" > "${files[turn]}/new$number.py"
    done
    began=${EPOCHREALTIME/./}
    bash "$SANDBOXRUN_TURN_HOOK" end < /dev/null | grep -q 'landed 10 files' || exit 1
    echo $((${EPOCHREALTIME/./} - began))
done
"""


def measure(session, files):
    repo = session.repository(f"r{files}", files)
    folders = sorted({str(path.parent.relative_to(repo)) for path in repo.glob("**/f0.py")})[:TURNS]
    (repo / "toy").write_text(AGENT.replace("FOLDERS", " ".join(folders)))
    session.sh("chmod +x toy; git gc -q; sync", repo)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    argv, times = [SANDBOXRUN, "--verbose", "--land", "turn", "--", "./toy"], []
    with (
        open(session.root / "log", "w") as log,
        subprocess.Popen(argv, cwd=repo, env=session.env, stderr=log, **pipes) as run,
    ):
        run.stdout.readline()
        time.sleep(2)
        for turn in range(TURNS):
            run.stdin.write(f"{turn}\n")
            times.append(int(run.stdout.readline()) / 1000)
            time.sleep(0.5)  # the signals' rate is limited
        before = sum(psutil.Process(run.pid).cpu_times()[:2])
        time.sleep(10)
        idle = (sum(psutil.Process(run.pid).cpu_times()[:2]) - before) * 10
    pauses = [float(ms) for ms in re.findall(r"paused the command for ([\d.]+)", (session.root / "log").read_text())]
    for name, values in (("From the turn's end until it has landed", times), ("The command is paused", pauses)):
        figures = (values[0], statistics.median(values[:10]), statistics.median(values[-10:]), max(values))
        print(f"| {name} |", *(f"{value:.0f} ms |" for value in figures))
    print(f"Idle: {idle:.1f}% of a core")


if __name__ == "__main__":
    with bench() as session:
        (session.root / "home/.config/sandboxrun/agents").mkdir(parents=True)
        (session.root / "home/.config/sandboxrun/agents/toy.yaml").write_text(PROFILE)
        print("| | First turn | Turns 1 to 10 | Turns 191 to 200 | Slowest |\n|---|--:|--:|--:|--:|")
        measure(session, int(sys.argv[1]) if sys.argv[1:] else 100_000)
