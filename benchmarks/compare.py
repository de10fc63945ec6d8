"""The time that sandboxrun and its peers add to a command, interleaved. srt needs npm, socat and ripgrep.

try is measured if it is on PATH, together with its try-summary and try-commit.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import time
from typing import NamedTuple

from bench import ROOT, SANDBOXRUN, bench

PEERS = ROOT / ".tools/peers"
SANDLOCK = """
import os, sys
from sandlock import Sandbox
here, system = os.getcwd(), ["/usr", "/lib", "/lib64", "/bin", "/etc", "/proc", "/dev"]
box = Sandbox(fs_readable=system, fs_writable=[here, "/dev/null"], workdir=here, cwd=here, on_exit="commit")
sys.exit(not box.run(sys.argv[1:]).success)
"""
SAVE = """
import os
for number in range(1500):
    with open("src/p0/.draft", "w") as draft:
        draft.write(f"{number}")
    os.rename("src/p0/.draft", f"src/p0/m{number % 10}/f0.py")
"""
NARROW = "write: {allow: [src/p0/, src/p1/, src/p2/]}"
EDIT = "echo '# more' >> src/p0/m0/f1.py", "grep -q more src/p0/m0/f1.py; truncate -s -7 src/p0/m0/f1.py"
EDITED = "src/p[01]/*/* src/p2/m[1-4]?/*"
PROGRAMS = "for n in $(seq 600); do /bin/true; done"


class Workload(NamedTuple):
    size: str
    script: str
    check: str = "true"  # fails unless the script's work is in the repository, and takes it out again
    audit: str = "{}"
    counts: bool = True


WORKLOADS = {
    "One edit, small": Workload("small", *EDIT),
    "One edit, large": Workload("large", *EDIT),
    "Create 4,000 files": Workload(
        "small",
        "for d in $(seq 40); do mkdir -p src/p0/new/$d; for f in $(seq 100); do echo $f > src/p0/new/$d/$f; done; done",
        "test -s src/p0/new/40/100; mv src/p0/new ../used-$$",
    ),
    "Edit 2,400 files": Workload(
        "large",
        f"for f in {EDITED}; do echo '# more' >> $f; done",
        f"grep -q more src/p2/m49/f9.py; truncate -s -7 {EDITED}",
    ),
    "Search 9,600 files": Workload("large", "grep -r 'return 996' src/p[0-8] src/p9/m[1-6]? > /dev/null"),
    "Save 1,500 times by rename": Workload(
        "small", "/usr/bin/python3 -S save.py", "grep -q 1499 src/p0/m9/f0.py; truncate -s 1 src/p0/m?/f0.py"
    ),
    "Start 600 programs": Workload("small", PROGRAMS, audit="{programs: false}"),
    "The same, each recorded (not in the mean)": Workload("small", PROGRAMS, counts=False),
}


def launchers(session, workload):
    def policy(name, text):
        (path := session.root / f"{name}.yaml").write_text(f"version: 1\n{text}\naudit: {workload.audit}\n")
        return ["--policy", str(path)]

    settings = {
        "network": {"allowedDomains": [], "deniedDomains": []},
        "filesystem": {"denyRead": ["./**/.env"], "allowWrite": ["."], "denyWrite": []},
    }
    (session.root / "srt.json").write_text(json.dumps(settings))
    shipped = (ROOT / "policies/default.yaml").read_text().replace("version: 1", "")
    default = [] if workload.audit == "{}" else policy("default", shipped)
    tools = {
        "bare": ["sh", "-ec"],
        "default": [SANDBOXRUN, *default, "--", "sh", "-ec"],
        "narrow": [SANDBOXRUN, *policy("narrow", NARROW), "--", "sh", "-ec"],
        "sandlock": [f"{PEERS}/bin/python", "-c", SANDLOCK, "sh", "-ec"],
        "srt": [f"{PEERS}/node_modules/.bin/srt", "--settings", f"{session.root}/srt.json", "-c"],
    }
    if program := shutil.which("try"):
        tools["try"] = ["env", f"PATH={os.path.dirname(program)}:{session.env['PATH']}", "SHELL=/bin/sh", "try", "-y"]
    return tools


def measure(session, tools, repo, workload, rounds):
    samples = {tool: [] for tool in tools}
    for _ in range(rounds + 1):
        for tool, launcher in tools.items():
            os.sync()  # nobody pays for the writes of the one before
            time.sleep(0.1)
            samples[tool].append(session.time([*launcher, workload.script], repo)[0])
            session.sh(workload.check, repo)
    return {tool: statistics.median(runs[1:]) for tool, runs in samples.items()}


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--rounds", type=int, default=5, help="after one to warm up")
    options.add_argument("--only", default="", help="the workloads with this in their name")
    options.add_argument("--without", action="append", default=[], choices=["sandlock", "srt", "try"])
    options.add_argument("--small", type=int, default=240, help="how many files the small repository has")
    options.add_argument("--large", type=int, default=84_000, help="how many files the large repository has")
    chosen = options.parse_args()
    subprocess.run([ROOT / "bin/install-tools", "benchmarks/peers"], check=True)
    added, repos = {}, {}
    with bench() as session:
        for name, workload in WORKLOADS.items():
            if chosen.only not in name:
                continue
            if workload.size not in repos:
                repos[workload.size] = session.repository(workload.size, getattr(chosen, workload.size))
                (repos[workload.size] / "save.py").write_text(SAVE)
            tools = {tool: argv for tool, argv in launchers(session, workload).items() if tool not in chosen.without}
            if not added:
                print("| Workload |", " | ".join(tools), "|\n|---" + "|--:" * len(tools) + "|")
            medians = measure(session, tools, repos[workload.size], workload, chosen.rounds)
            bare = medians.pop("bare")
            for tool, median in medians.items():
                added.setdefault(tool, []).extend([median - bare] * workload.counts)
            print(f"| {name} | {bare:,.0f} |", *(f"+{median - bare:,.0f} |" for median in medians.values()), flush=True)
    means = {tool: statistics.geometric_mean(times) for tool, times in added.items() if times}
    print("| Geometric mean | |", *(f"+{mean:,.0f} |" for mean in means.values()))
    for ours in list(means)[:2]:
        ratios = (f"{mean / means[ours]:.2f} |" for mean in list(means.values())[2:])
        print(f"| Times what {ours} adds | | | |", *ratios)


if __name__ == "__main__":
    main()
