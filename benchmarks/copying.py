"""The copy workspace on 5,000 files beside a node_modules of 95,000. Arguments are passed on to sandboxrun."""

import shutil
import statistics
import sys
import time

from bench import SANDBOXRUN, bench


def install_packages(repo, files):
    """A hundred files a package, ten a folder."""
    for number in range(files):
        folder = repo / f"node_modules/package{number // 100}/lib{number // 10 % 10}"
        if number % 10 == 0:
            folder.mkdir(parents=True)
        (folder / f"f{number % 10}.js").write_text(f"module.exports = {number};\n")


def measure(b, repo):
    """Milliseconds until the command runs, and until sandboxrun has ended."""
    began = time.time()
    command = ["--workspace", "copy", *sys.argv[1:], "--", "sh", "-c", "date +%s.%N > started"]
    whole, _ = b.time([SANDBOXRUN, *command], repo)
    started = float((repo / "started").read_text())
    b.sh(f"'{SANDBOXRUN}' gc >/dev/null 2>&1", repo)  # so that no deletion runs beside the next measurement
    return (started - began) * 1000, whole


def main():
    with bench() as b:
        repo = b.repository("repo", 5000)
        install_packages(repo, 95_000)
        for name in ("No saved listing", "Saved listing"):
            times = []
            for _ in range(3):
                if name == "No saved listing":
                    shutil.rmtree(b.root / "home/.local", ignore_errors=True)
                times.append(measure(b, repo))
            start, whole = map(statistics.median, zip(*times, strict=True))
            print(f"{name}: starts in {start:.0f} ms, ends in {whole:.0f} ms")


if __name__ == "__main__":
    main()
