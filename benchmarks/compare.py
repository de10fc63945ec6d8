"""sandboxrun beside the bare command and its peers, interleaved. Needs npm, socat and ripgrep, for srt."""

import argparse
import json
import os
import statistics
import subprocess
import time

from bench import ROOT, SANDBOXRUN, bench

PEERS = ROOT / ".tools/peers"
SANDLOCK = """
import os, sys
from sandlock import Sandbox
here, system = os.getcwd(), ["/usr", "/lib", "/lib64", "/bin", "/etc", "/proc", "/dev"]
box = Sandbox(fs_readable=system, fs_writable=[here, "/dev/null"], workdir=here, cwd=here, on_exit="commit")
sys.exit(not box.run(sys.argv[1:]).success)
"""
EDIT = "echo more >> README.md"
# Each has a repository, a script, and a check that the script's work is in the repository, which also resets it.
WORKLOADS = {
    "One edit, small": ("small", EDIT, "grep -q more README.md; echo readme > README.md"),
    "One edit, large": ("large", EDIT, "grep -q more README.md; echo readme > README.md"),
    "Create 10,000 files": (
        "small",
        "mkdir new; cd new; for d in $(seq 100); do mkdir $d; for f in $(seq 100); do echo $f > $d/$f.txt; done; done",
        "test -s new/100/100.txt; mv new ../used-$$",
    ),
    "Edit 5,000 files": (
        "large",
        "for f in src/p[0-4]/*/*; do echo '# more' >> $f; done",
        "grep -q more src/p4/m99/f9.py; truncate -s -7 src/p[0-4]/*/*",
    ),
    "Search 20,000 files": ("large", "grep -r 'return 996' src/p? src/p1? > /dev/null", "true"),
    "Start 300 programs": ("small", "for n in $(seq 300); do /bin/true; done", "true"),
}
SIZES = {"small": 236, "large": 100_000}


def launchers(root):
    settings = {
        "network": {"allowedDomains": [], "deniedDomains": []},
        "filesystem": {"denyRead": ["./**/.env"], "allowWrite": ["."], "denyWrite": []},
    }
    (root / "srt.json").write_text(json.dumps(settings))
    return {
        "bare": ["sh", "-ec"],
        "sandboxrun": [SANDBOXRUN, "--", "sh", "-ec"],
        "sandlock": [f"{PEERS}/bin/python", "-c", SANDLOCK, "sh", "-ec"],
        "srt": [f"{PEERS}/node_modules/.bin/srt", "--settings", f"{root}/srt.json", "-c"],
    }


def measure(session, tools, repo, script, check, rounds):
    samples = {tool: [] for tool in tools}
    for _ in range(rounds + 1):
        for tool, launcher in tools.items():
            os.sync()  # nobody pays for the writes of the one before
            time.sleep(0.1)
            samples[tool].append(session.time([*launcher, script], repo))
            session.sh(check, repo)
    return {
        tool: [statistics.median(column) for column in zip(*runs[1:], strict=True)] for tool, runs in samples.items()
    }


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--rounds", type=int, default=5, help="after one to warm up")
    options.add_argument("--only", default="", help="the workloads with this in their name")
    options.add_argument("--without", action="append", default=[], choices=["sandlock", "srt"])
    chosen = options.parse_args()
    subprocess.run([ROOT / "bin/install-tools", "benchmarks/peers"], check=True)
    with bench() as session:
        tools = {name: argv for name, argv in launchers(session.root).items() if name not in chosen.without}
        ratios = {peer: [] for peer in list(tools)[2:]}
        repos = {}
        print("| Workload |", " | ".join(tools), "|\n" + "|---" * (len(tools) + 1) + "|")
        for name, (size, script, check) in WORKLOADS.items():
            if chosen.only in name:
                repos[size] = repos.get(size) or session.repository(size, SIZES[size])
                medians = measure(session, tools, repos[size], script, check, chosen.rounds)
                cells = [f"{medians['bare'][0]:,.0f} ms", "{:,.0f} ms, {:.0f} MB".format(*medians["sandboxrun"])]
                for peer, found in ratios.items():
                    found.append(medians[peer][0] / medians["sandboxrun"][0])
                    cells.append("{:,.0f} ms, {:.0f} MB".format(*medians[peer]) + f" ({found[-1]:.1f}x)")
                print(f"| {name} |", " | ".join(cells), "|", flush=True)
        print("| Geometric mean | | |", *(f"{statistics.geometric_mean(found):.2f}x |" for found in ratios.values()))


if __name__ == "__main__":
    main()
