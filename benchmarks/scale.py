"""How promotion's time and memory grow with the job."""

import os

from bench import SANDBOXRUN, bench

CREATE = "mkdir new; cd new; for d in $(seq {}); do mkdir $d; for f in $(seq 100); do echo $f > $d/$f; done; done"
JOBS = {
    "Create 10,000 files": CREATE.format(100),
    "Create 100,000 files": CREATE.format(1000),
    "Write one 2 GB file": "head -c 2G /dev/zero > new",
}


def main():
    print("| Job | Bare | sandboxrun | Added | Peak memory |\n|---|---|---|---|---|")
    with bench() as session:
        repo = session.repository("small", 236)
        for number, (name, script) in enumerate(JOBS.items()):
            figures = []
            for launcher in ([], [SANDBOXRUN, "--"]):
                os.sync()
                figures.append(session.time([*launcher, "sh", "-ec", script], repo))
                (repo / "new").rename(session.root / f"used-{number}-{len(figures)}")
            (bare, _), (ours, memory) = figures
            print(f"| {name} | {bare:,.0f} ms | {ours:,.0f} ms | {ours - bare:,.0f} ms | {memory:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
