"""Runs on a copy under Landlock, beside a small run and `git status`. Arguments are passed on to sandboxrun."""

import os
import statistics
import sys

from bench import SANDBOXRUN, bench

EDIT = [SANDBOXRUN, "--isolation", "landlock", *sys.argv[1:], "--", "sh", "-c", "echo more >> src/p0/m0/f1.py"]


def install_packages(repo, files):
    """A hundred files a package, ten a folder."""
    for number in range(files):
        folder = repo / f"node_modules/package{number // 100}/lib{number // 10 % 10}"
        if number % 10 == 0:
            folder.mkdir(parents=True)
        (folder / f"f{number % 10}.js").write_text(f"module.exports = {number};\n")


def main():
    with bench() as session:
        small, large = session.repository("small", 240), session.repository("large", 84_000)
        install_packages(packages := session.repository("packages", 5000), 95_000)
        jobs = {
            "One edit in 240 files": (EDIT, small),
            "One edit in 84,000 files": (EDIT, large),
            "`git status` in 84,000 files": (["git", "status"], large),
            "One edit in 5,000 files, beside a `node_modules` of 95,000": (EDIT, packages),
        }
        times = {name: [] for name in jobs}
        for _ in range(8):
            for name, (argv, repo) in jobs.items():
                os.sync()
                times[name].append(session.time(argv, repo)[0])
        print("| Job | First | Later |\n|---|--:|--:|")
        for name, (first, *later) in times.items():
            print(f"| {name} | {first:,.0f} ms | {statistics.median(later):,.0f} ms |")


if __name__ == "__main__":
    main()
