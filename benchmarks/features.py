"""Each feature through each interface, at two sizes. `--million` adds a repository of a million files."""

import os
import shutil
import statistics
import sys

from bench import SANDBOXRUN, bench

EDIT = ["--", "sh", "-c", "echo more >> README.md"]
API = "import sandboxrun\nfor _ in range({}): assert sandboxrun.run(['sh', '-c', 'echo x >> README.md']).exit_code == 0"
CHECKS = "version: 1\nwrite: {allow: ['**']}\nchecks: [{name: safe, files: 'new/*/*.yaml', forbid: {root: true}}]\n"
NARROW = "version: 1\nwrite: {allow: [README.md]}\n"


def row(name, *figures):
    print(
        f"| {name} |", *(f"{milliseconds:,.0f} ms, {memory:.0f} MB |" for milliseconds, memory in figures), flush=True
    )


def once(session, repo, *arguments, codes=(0,)):
    os.sync()
    return session.time([SANDBOXRUN, *arguments], repo, codes)


def warm(session, repo, *arguments):
    samples = [once(session, repo, *arguments) for _ in range(4)][1:]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def starting(session, sizes):
    repos = [session.repository(f"r{size}", size) for size in sizes]
    for repo in repos:
        session.sh("git gc -q", repo)
    (session.root / "narrow.yaml").write_text(NARROW)
    print("\n| One edit |", *(f"{size:,} files |" for size in sizes), "\n" + "|---" * (len(sizes) + 1) + "|")
    row("First run, no caches", *(once(session, repo, *EDIT) for repo in repos))
    row("Overlay", *(warm(session, repo, *EDIT) for repo in repos))
    row("Overlay, narrow policy", *(warm(session, repo, "--policy", "../narrow.yaml", *EDIT) for repo in repos))
    for name, flags in (("Warm copy", ("--workspace", "copy")), ("Landlock", ("--isolation", "landlock"))):
        row(name, *(warm(session, repo, *flags, *EDIT) for repo in repos[:2]))
    calls = [[session.time([sys.executable, "-I", "-c", API.format(n)], repo) for n in (1, 6)] for repo in repos]
    row("Python API, each further call", *(((many[0] - one[0]) / 5, many[1]) for one, many in calls))


def kept_run(session, count):
    repo, other = (session.repository(f"{name}{count}", 236) for name in "ko")
    (session.root / "checks.yaml").write_text(CHECKS)
    fill = "mkdir -p new/$d; for f in $(seq 100); do echo a: $f > new/$d/$f.yaml; done"
    script = f"for d in $(seq {count // 100}); do {fill}; done"
    return {
        "Run, held": once(session, repo, "--review", "--", "sh", "-c", script, codes=(121,)),
        "diff": once(session, repo, "diff", "last"),
        "export": once(session, repo, "export", "last", "-o", "../bundle"),
        "import": once(session, other, "import", "../bundle"),
        "apply": once(session, repo, "apply", "last"),
        "undo": once(session, repo, "undo", "last"),
        "apply, with a check on each": once(session, repo, "apply", "last", "--policy", "../checks.yaml"),
    }


def many_runs(session, count):
    repo = session.repository("many", 236)
    session.env["SANDBOXRUN_STATE_DIR"] = str(session.root / "many-state")
    once(session, repo, *EDIT)
    (first,) = session.root.glob("many-state/repos/*/runs/*")
    for number in range(count):
        shutil.copytree(first, first.parent / f"{number:020}-{number:010x}")
    print(f"\n| With {count:,} runs kept | |\n|---|---|")
    for name, arguments in {"One edit": EDIT, "runs": ["runs"], "show last": ["show", "last"], "gc": ["gc"]}.items():
        row(name, warm(session, repo, *arguments))


def long_history(session, count):
    repo = session.repository("history", 236)
    commit = (
        "commit refs/heads/old\ncommitter D <d@example.test> {0} +0000\ndata 0\nM 644 inline f{1}\ndata <<E\n{0}\nE\n\n"
    )
    (session.root / "stream").write_text("".join(commit.format(number, number % 100) for number in range(count)))
    session.sh("git fast-import --quiet < ../stream", repo)
    print(f"\n| With {count:,} commits | |\n|---|---|")
    row("First run", once(session, repo, *EDIT))
    row("Later runs", warm(session, repo, *EDIT))
    session.sh("git commit -qam more", repo)
    row("After a new commit", once(session, repo, *EDIT))


def main():
    with bench() as session:
        starting(session, (2_000, 20_000, *([1_000_000] if "--million" in sys.argv else [])))
        few, many = kept_run(session, 1_000), kept_run(session, 20_000)
        print("\n| New files | 1,000 | 20,000 |\n|---|---|---|")
        for name in few:
            row(name, few[name], many[name])
        long_history(session, 50_000)
        many_runs(session, 10_000)


if __name__ == "__main__":
    main()
