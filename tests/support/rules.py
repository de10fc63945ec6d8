"""Policies and changes for tests of the pure parts."""

from sandboxrun.judge.changes import Change, Entry
from sandboxrun.judge.rules import Rules
from sandboxrun.policy.load import Source, parse_policy
from sandboxrun.secrets.files import is_secret_name

FILE, DIR = Entry("file", 0o644), Entry("dir", 0o755)


def policy_of(*texts):
    sources = (Source(f"/policies/p{n or ''}.yaml", f"version: 1\n{text}".encode()) for n, text in enumerate(texts))
    return parse_policy(tuple(sources))


def rules_of(*texts, folders=()):
    return Rules(policy_of(*texts), lambda path: path in folders, is_secret_name)


def added(path):
    """A path that ends in a slash is a folder; `a -> b` is a link."""
    path, is_link, target = path.partition(" -> ")
    entry = Entry("symlink", 0o777, content=target) if is_link else DIR if path.endswith("/") else FILE
    return Change(path.rstrip("/"), None, entry)


def deleted(path):
    return Change(path.rstrip("/"), added(path).after, None)
