"""A scratch repository, home and state folder, and ways to run sandboxrun in them from an empty environment."""

import getpass
import json
import os
import stat
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SANDBOXRUN = [sys.executable, "-I", "-m", "sandboxrun"]
SECRET = "canary-7d41b9e02c6a53f8"
NARROW = "write: {allow: [bots/, main.go]}\nhide: [/vault/]\n"
WIDE = "write: {allow: ['**']}\n"
TRACKED = {
    ".gitignore": ".env\ndist/\n*.log\n",
    ".env.example": "TOKEN=\n",
    "README.md": "readme\n",
    "main.go": "package main\n",
    "bots/old/notes.txt": "old\n",
    "bots/old/sub/deep.txt": "deep\n",
    "src/app.py": "print(1)\n",
}
UNTRACKED = {".env": f"TOKEN={SECRET}\n", "vault/roles.yaml": f"admin: {SECRET}\n"}


def snapshot(root):
    """Type, mode and content of every path but the top .git."""
    found, pending = {}, [Path(root)]
    for folder in pending:
        for path in folder.iterdir():
            if path == Path(root, ".git"):
                continue
            mode = path.lstat().st_mode
            is_readable = stat.S_ISREG(mode) and os.access(path, os.R_OK)
            content = os.readlink(path) if stat.S_ISLNK(mode) else path.read_bytes() if is_readable else None
            found[str(path.relative_to(root))] = (oct(mode), content)
            if stat.S_ISDIR(mode) and os.access(path, os.R_OK | os.X_OK):
                pending.append(path)
    return found


@dataclass
class Result:
    code: int
    out: str
    err: str
    report: dict

    @property
    def blamed(self):
        return {finding["path"]: finding["rule"] for finding in self.report["findings"]}

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


class Box:
    def __init__(self, root, *flags):
        self.root, self.flags, self.launcher = root, list(flags), SANDBOXRUN
        self.repo, self.home, self.state = root / "repo", root / "home", root / "state"
        self.home.mkdir(parents=True)
        (self.home / ".gitconfig").write_text("[user]\nname = Dev\nemail = dev@example.test\n")
        self.env = {
            "PATH": "/usr/local/bin:/usr/bin:/bin",
            "HOME": str(self.home),
            "LANG": "C.UTF-8",
            "SANDBOXRUN_STATE_DIR": str(self.state),
            "FATHER_BOT_ALLOWED_USERS": getpass.getuser(),
        }
        self.write(TRACKED)
        self.sh("git init -qb main; git add -A; git commit -qm start")
        self.write(UNTRACKED)

    def write(self, files, under=None):
        for name, content in files.items():
            path = (under or self.repo) / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())

    def read(self, name):
        return (self.repo / name).read_text()

    def has(self, name):
        return os.path.lexists(self.repo / name)

    def audit(self):
        return [json.loads(line) for line in (self.state / "audit.jsonl").read_text().splitlines()]

    def sh(self, script, cwd=None):
        """On the host, unconfined."""
        return subprocess.check_output(["sh", "-ec", script], cwd=cwd or self.repo, env=self.env, text=True)

    def policy(self, text, name="policy.yaml"):
        (self.root / name).write_text("version: 1\n" + text)
        return str(self.root / name)

    def arguments(self, command, policy=NARROW, flags=()):
        """`policy` is a file's text after the version line, a file's name, or None for the default."""
        chosen = ["--policy", self.policy(policy) if "\n" in policy else policy] if policy else []
        (self.root / "report.json").unlink(missing_ok=True)
        argv = ["sh", "-ec", command] if isinstance(command, str) else command
        return [*chosen, "--report", str(self.root / "report.json"), *self.flags, *flags, "--", *argv]

    def launch_after(self, setup):
        """From now on, run this Python code in sandboxrun's process before it starts."""
        self.launcher = [
            sys.executable,
            "-I",
            "-c",
            f"import os, sys\n{setup}\nfrom sandboxrun.cli.main import main\nmain()",
        ]

    def start(self, arguments, env=None, cwd=None, **options):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options
        return subprocess.Popen(
            [*self.launcher, *arguments],
            cwd=cwd or self.repo,
            env=self.env | (env or {}),
            text=True,
            errors="replace",
            **streams,
        )

    def finish(self, process, stdin=None):
        try:
            out, err = process.communicate(stdin, timeout=120)
        finally:
            process.kill()
        assert "Traceback" not in err.partition("sandboxrun:")[2] and "a fault in sandboxrun" not in err, err
        return self.result(process, out, err)

    def result(self, process, out, err):
        report = self.root / "report.json"
        return Result(process.returncode, out, err, json.loads(report.read_text()) if report.exists() else {})

    def cli(self, *arguments, env=None, cwd=None):
        return self.finish(self.start(arguments, env, cwd))

    def run(self, command, policy=NARROW, flags=(), env=None, cwd=None, stdin=None):
        return self.finish(self.start(self.arguments(command, policy, flags), env, cwd), stdin)

    def lands(self, command, policy=NARROW, **options):
        result = self.run(command, policy, **options)
        assert result.code == 0, result.out + result.err
        return result

    def stays_out(self, command, policy=NARROW, code=120, **options):
        before = snapshot(self.repo)
        result = self.run(command, policy, **options)
        assert result.code == code, result.out + result.err
        assert snapshot(self.repo) == before
        return result

    def paused(self, before, after="true", policy=NARROW, flags=(), **options):
        """A run that has done `before`, and does `after` once `finish` gives it a line."""
        process = self.start(self.arguments(f"{before}; echo ready; read go; {after}", policy, flags), **options)
        assert process.stdout.readline() == "ready\n", process.stderr.read()
        return process

    def during(self, before, meanwhile, after="true", policy=NARROW):
        process = self.paused(before, after, policy)
        self.sh(meanwhile)
        return self.finish(process, "go\n")
