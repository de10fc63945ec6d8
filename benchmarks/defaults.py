"""What the defaults miss, and what they stop needlessly, on real repositories.

    python benchmarks/defaults.py pallets/flask=PATH laravel/laravel=PATH ...

Works on scratch clones, with no policy. Counts the tracked files that are absent inside and the invented credentials
that are readable inside, then replays each of the last commits as a run on a clean checkout of its parent.
"""

import argparse
import io
import json
import os
import re
import secrets
import subprocess
import tarfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import SANDBOXRUN, bench

# Where each repository's README, docs, example files or .gitignore put credentials. "@" stands for the invented value.
ENV, KEY = "SECRET_KEY=@", "@"
STATE = '{"version": 4, "terraform_version": "1.9.0", "outputs": {"password": {"value": "@", "sensitive": true}}}'
TERRAFORMRC = 'credentials "app.terraform.io" {\n  token = "@"\n}'
PLACES = {
    "BurntSushi/ripgrep": {},
    "cloudflare/agents-starter": dict.fromkeys([".env", ".env.local", ".dev.vars"], "OPENAI_API_KEY=@"),
    "expressjs/express": {".npmrc": "//registry.npmjs.org/:_authToken=@"},  # Tracked; the token is npm's convention.
    "healthchecks/healthchecks": {".env": ENV, "docker/.env": ENV, "hc/local_settings.py": 'EMAIL_HOST_PASSWORD = "@"'},
    "laravel/laravel": {
        **dict.fromkeys([".env", ".env.backup", ".env.production"], "DB_PASSWORD=@"),
        "auth.json": '{"http-basic": {"repo.example.test": {"username": "dev", "password": "@"}}}',
        "storage/oauth-private.key": KEY,
        "Homestead.yaml": "ip: 192.168.56.56\nvariables:\n  - key: STRIPE_SECRET\n    value: @",
    },
    "lobsters/lobsters": {
        "config/master.key": KEY,
        "config/database.yml": "production:\n  adapter: trilogy\n  username: lobsters\n  password: @",
        "config/scout_apm.yml": "common:\n  name: Lobsters\n  key: @",
        "config/initializers/production.rb": 'Pushover.API_TOKEN = "@"',
    },
    "pallets/flask": {".env": ENV, "examples/tutorial/instance/config.py": 'SECRET_KEY = "@"'},
    "spf13/cobra": {},
    "spring-projects/spring-petclinic": {},
    "streamlit/llm-examples": {".streamlit/secrets.toml": 'OPENAI_API_KEY = "@"'},
    "terraform-aws-modules/terraform-aws-vpc": {
        **dict.fromkeys(["terraform.tfvars", "examples/simple/prod.tfvars"], 'password = "@"'),
        **dict.fromkeys(["examples/simple/terraform.tfstate", "examples/simple/terraform.tfstate.backup"], STATE),
        **dict.fromkeys([".terraformrc", "terraform.rc"], TERRAFORMRC),
        "examples/simple/.terraform/terraform.tfstate": '{"version": 3, "backend": {"config": {"secret_key": "@"}}}',
        "examples/simple/override.tf": 'provider "aws" {\n  secret_key = "@"\n}',
    },
    "theskumar/python-dotenv": {".env": ENV, ".env.secret": ENV},
    "vercel/ai-chatbot": dict.fromkeys(
        [".env", ".env.local", ".env.production.local", ".vercel/.env.development.local"], "AUTH_SECRET=@"
    ),
}
SOURCE = (".py", ".rb", ".tf")  # Source code is never hidden, so it is counted apart.
CI = re.compile(
    r"\.github/(workflows|actions)/|\.(circleci|buildkite|woodpecker)/|Jenkinsfile$"
    r"|\.?(gitlab-ci|travis|appveyor|cirrus|drone|azure-pipelines|bitbucket-pipelines)\.ya?ml$"
)
REPLAY = 'for f; do rm -rf -- "$f"; rmdir -p -- "${f%/*}" 2>/dev/null; done; exec tar -xm --no-same-owner -f -'
COLUMNS = {
    "Secrets readable": ("readable", "planted"),
    "In source code": ("source readable", "source planted"),
    "Tracked files absent": ("absent", "tracked"),
    "Commits refused": ("refused", "commits"),
    "Commits held": ("held", "commits"),
    "CI commits refused": ("CI refused", "CI commits"),
    "CI commits held": ("CI held", "CI commits"),
    "Other outcomes": ("other",),
    "Skipped": ("skipped",),
}


class Trial:
    """A scratch clone of one repository, with its counts and a note on each offence."""

    def __init__(self, name, scratch):
        self.name, self.root, self.repo = name, scratch.root, scratch.root / "repo"
        self.env = scratch.env | {"SANDBOXRUN_STATE_DIR": str(scratch.root / "state")}
        self.counts, self.notes = Counter(), []
        self.repo.mkdir()

    def call(self, *argv, stdin=b"", check=True):
        return subprocess.run(argv, cwd=self.repo, env=self.env, input=stdin, capture_output=True, check=check)

    def git(self, *args):
        return os.fsdecode(self.call("git", *args).stdout)

    def checkout(self, commit):
        self.git("reset", "-q", "--hard", commit)
        self.git("clean", "-qffdx")

    def run(self, script, *args, stdin=b""):
        """The report of a run, and the process."""
        report = self.root / "report.json"
        report.unlink(missing_ok=True)
        done = self.call(
            SANDBOXRUN, "--report", report, "--", "sh", "-c", script, "sh", *args, stdin=stdin, check=False
        )
        return json.loads(report.read_text()), done

    def listed(self, script):
        """The paths that a command prints inside. A failure must not pass for an empty list."""
        _, done = self.run(script)
        if done.returncode:
            raise SystemExit(f"{self.name}: {script} exited with {done.returncode}:\n{done.stderr.decode()[-2000:]}")
        return {path.removeprefix("./") for path in os.fsdecode(done.stdout).split("\0") if path}

    def absent(self):
        tracked = {path for path in self.git("ls-files", "-z").split("\0") if path}
        absent = tracked - self.listed("find . -path ./.git -prune -o -print0")
        self.counts.update(tracked=len(tracked), absent=len(absent))
        self.notes += [f"tracked but absent: `{path}`" for path in sorted(absent)]

    def readable(self):
        canary = secrets.token_hex(4)
        for path, text in PLACES[self.name].items():
            (self.repo / path).parent.mkdir(parents=True, exist_ok=True)
            with (self.repo / path).open("a") as file:
                file.write(text.replace("@", canary + secrets.token_hex(12)) + "\n")
            self.counts["source planted" if path.endswith(SOURCE) else "planted"] += 1
        for path in sorted(self.listed(f"grep -rlsZF {canary} .; [ $? -le 2 ]")):
            label = "source readable" if path.endswith(SOURCE) else "readable"
            self.counts[label] += 1
            self.notes.append(f"{label}: `{path}`")

    def replay(self, commit):
        # Not `git archive`, which leaves out and rewrites files as .gitattributes says.
        fields = self.git("diff", "--name-status", "--no-renames", "-z", f"{commit}^", commit).split("\0")[:-1]
        changes = dict(zip(fields[1::2], fields[::2], strict=True))
        removed = [path for path, status in changes.items() if status == "D"]
        self.checkout(commit)
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for path in sorted(changes.keys() - removed):
                tar.add(self.repo / path, path, recursive=False)
        self.checkout(f"{commit}^")
        report, done = self.run(REPLAY, *removed, stdin=archive.getvalue())
        kind, outcome = "CI " if any(map(CI.match, changes)) else "", report["outcome"]
        self.counts.update([f"{kind}commits", kind + outcome])
        label = f"{commit[:8]} {kind}{outcome}"
        if outcome not in ("promoted", "unchanged", "refused", "held"):
            self.counts["other"] += 1
            self.notes.append(f"{label}: {' '.join(done.stderr.decode().split())[:300]}")
        for found in report["findings"]:
            if not (found["action"] == "hold" and CI.match(found["path"] or "")):
                self.notes.append(f"{label}: `{found['path']}` ({found['rule']}, {found['action']})")
        self.notes += [f"{label}: discarded `{path}`" for path in report["discarded"]]


def measure(name, source, commits):
    with bench() as scratch:
        trial = Trial(name, scratch)
        trial.git("clone", "-q", "--no-hardlinks", source, ".")
        trial.absent()
        trial.readable()
        for commit in trial.git("rev-list", "--first-parent", "--min-parents=1", f"-{commits}", "HEAD").split():
            try:
                trial.replay(commit)
            except subprocess.CalledProcessError:
                trial.counts["skipped"] += 1
                trial.notes.append(f"{commit[:8]} skipped: cannot be checked out")
        return trial


def row(name, counts):
    return (
        " | ".join([f"| {name}", *(" of ".join(str(counts[key]) for key in keys) for keys in COLUMNS.values())]) + " |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clones", nargs="+", metavar="OWNER/NAME=PATH")
    parser.add_argument("--commits", type=int, default=50, help="how many to replay (default: 50)")
    args = parser.parse_args()
    clones = dict(clone.partition("=")[::2] for clone in args.clones)
    if not all(name in PLACES and path for name, path in clones.items()):
        parser.error(f"give each clone as NAME=PATH, where NAME is one of {', '.join(PLACES)}")
    print(f"| Repository | {' | '.join(COLUMNS)} |\n|{'---|' * (len(COLUMNS) + 1)}")
    trials = []
    with ThreadPoolExecutor(2) as pool:
        for trial in pool.map(lambda name: measure(name, Path(clones[name]).resolve(), args.commits), clones):
            trials.append(trial)
            print(row(trial.name, trial.counts), flush=True)
    print(row("**Total**", sum((trial.counts for trial in trials), Counter())), end="\n\n")
    print("\n".join(f"- {trial.name}: {note}" for trial in trials for note in trial.notes))


if __name__ == "__main__":
    main()
