"""Scan real sources as if a run had added every file: python benchmarks/false_alarms.py FOLDER..."""

import os
import sys
import time
from collections import Counter
from pathlib import Path

from sandboxrun.judge.findings import SECRET_RULE
from sandboxrun.secrets.detectors import KnownSecrets
from sandboxrun.secrets.scan import scan_content, whole_segment


def measure(folder: Path) -> None:
    files = sorted(path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    pieces = [whole_segment(os.fspath(path.relative_to(folder)), path.read_bytes()) for path in files]
    started = time.process_time()
    findings = scan_content(KnownSecrets(), pieces, lambda _: (), lambda _: False)
    seconds, megabytes = time.process_time() - started, sum(len(piece.data) for piece in pieces) / 1e6
    counts = Counter(rule for rule, _ in {(finding.rule, finding.path) for finding in findings})
    print(f"{folder}: {len(files)} files, {megabytes:.1f} MB, {seconds * 1000:.0f} ms, files found: {dict(counts)}")
    for finding in findings:
        if finding.rule in (SECRET_RULE, "builtin.instructions"):
            print(f"    {finding.path}: {finding.message}")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        measure(Path(argument))
