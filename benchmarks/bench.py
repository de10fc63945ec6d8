"""What the benchmarks share: scratch repositories, an empty environment, and a stopwatch for whole commands."""

import os
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SANDBOXRUN = os.environ.get("SANDBOXRUN") or str(ROOT / "bin/sandboxrun")


class Bench:
    def __init__(self, root):
        self.root = Path(root)
        (self.root / "home").mkdir()
        (self.root / "home/.gitconfig").write_text("[user]\nname = Dev\nemail = dev@example.test\n[gc]\nauto = 0\n")
        self.env = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": f"{root}/home", "LANG": "C.UTF-8"}

    def sh(self, script, cwd):
        subprocess.run(["sh", "-ec", script], cwd=cwd, env=self.env, check=True)

    def repository(self, name, files, *, commit=True):
        """Ten files a folder, a hundred folders a package, and a .env."""
        repo = self.root / name
        for number in range(files):
            folder = repo / f"src/p{number // 1000}/m{number // 10 % 100}"
            if number % 10 == 0:
                folder.mkdir(parents=True)
            (folder / f"f{number % 10}.py").write_text(f"def value():\n    return {number % 997}\n" * 8)
        (repo / "README.md").write_text("readme\n")
        (repo / ".gitignore").write_text(".env\nnode_modules/\n")
        (repo / ".env").write_text("API_TOKEN=invented-5f1c0e7a9b3d42c8\n")
        self.sh("git init -q; git add -A; git commit -qm start" if commit else "git init -q", repo)
        return repo

    def time(self, argv, cwd, codes=(0,), env=None):
        """Milliseconds, and the peak memory of the largest process in MB."""
        with tempfile.TemporaryFile() as errors:
            quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": errors}
            began = time.perf_counter()
            process = subprocess.Popen(argv, cwd=cwd, env=self.env | (env or {}), **quiet)
            _, status, usage = os.wait4(process.pid, 0)
            elapsed = time.perf_counter() - began
            process.returncode = os.waitstatus_to_exitcode(status)
            errors.seek(0)
            if process.returncode not in codes:
                raise SystemExit(f"{argv} exited with {process.returncode}:\n{errors.read().decode()[-2000:]}")
        return elapsed * 1000, usage.ru_maxrss / 1024


@contextmanager
def bench():
    with tempfile.TemporaryDirectory() as root:
        yield Bench(root)
