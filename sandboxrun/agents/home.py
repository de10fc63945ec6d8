"""Setting up an agent's private home: its settings, its conversations, the user's instructions and its login."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import reduce
from itertools import count

from msgspec import Struct

from sandboxrun.agents.profile import Agent, Seeds, expand
from sandboxrun.fs import durable
from sandboxrun.fs.durable import locked
from sandboxrun.fs.host import head
from sandboxrun.fs.paths import relocated
from sandboxrun.linux.mounts import OWN, Bind, Mount, Text
from sandboxrun.policy.schema import Policy
from sandboxrun.repo.state import Location, RunFolder, home_folder
from sandboxrun.sandbox.home import Home, empty_home, get_file, home_inside, put_file

_LONGEST_NAME = 200
_FEEDBACK_FILE = f"{OWN}/feedback"
_MAX_INSTRUCTION_BYTES = 1 << 22


class AgentHome(Struct, frozen=True, kw_only=True):
    """All that decides what an agent finds in its home."""

    agent: Agent
    login: str | None  # the path of the stored login, if the run uses it
    policy: Policy
    location: Location
    cwd: str
    allow_hosts: Sequence[str]
    network_variables: dict[str, str]
    feedback: str = ""  # why the previous attempt was refused

    @contextmanager
    def open(self, environ: Mapping[str, str], run: RunFolder, moves: Mapping[str, str]) -> Iterator[Home]:
        profile, is_kept = self.agent.profile, self.policy.home.value == "keep"
        with ExitStack() as stack:
            if is_kept:
                identity = [layer.values for layer in self.policy.layers], sorted(self.allow_hosts)
                folder = stack.enter_context(_kept_home(self._kept_folder(*identity)))
            else:
                folder = stack.enter_context(empty_home(environ, run, moves)).folder
            inside = home_inside(folder, environ, moves)
            variables = self._seed(folder, inside, environ, moves)
            mounts = [*(self._sessions(inside, moves, stack) if is_kept else ()), *self._shared(inside, environ)]
            if self.feedback:
                mounts.append(Text(os.fsencode(self.feedback), _FEEDBACK_FILE))
                variables["SANDBOXRUN_FEEDBACK"] = _FEEDBACK_FILE
            if path := profile.instructions:
                target = f"{inside}/{path}"
                own = next((mount for mount in mounts if mount.target == target), None)
                if self.feedback:
                    mounts = [*(mount for mount in mounts if mount is not own), self._with_feedback(own, target, run)]
                if own or self.feedback:
                    stack.callback(_restore, folder, path, get_file(folder, path) or None)
                    variables |= {profile.instructions_env: target} if profile.instructions_env else {}
            if profile.login and self.login:
                from sandboxrun.agents.login import borrowed_login

                stack.enter_context(borrowed_login(self.login, profile.login, folder))
            elif profile.login:
                put_file(folder, profile.login.file, None)  # a run that was killed leaves its copy
            note = f"to go on with an earlier conversation under Landlock, {profile.resume_hint}"
            yield Home(
                folder, inside, variables, tuple(mounts), (note,) * bool(is_kept and moves and profile.resume_hint)
            )

    def _kept_folder(self, *identity: object) -> str:
        digest = hashlib.sha256(repr(identity).encode()).hexdigest()
        return f"{self.location.folder}/homes/{self.agent.name}-{digest[:16]}"

    def _seed(self, folder: str, inside: str, environ: Mapping[str, str], moves: Mapping[str, str]) -> dict[str, str]:
        """Write the agent's settings, and return its variables."""
        profile, repo, cwd = self.agent.profile, relocated(self.location.repo, moves), relocated(self.cwd, moves)
        values = self.network_variables | {"repo": repo, "cwd": cwd, "home": inside}
        variables: dict[str, str] = expand(profile.env.set, values)
        variables |= {name: environ[name] for name in profile.env.pass_ if name in environ}
        _seed_home(folder, profile.home, values)
        for endpoint in profile.endpoints:
            key = next((values[name] for name in endpoint.keys if name in values), None)
            if key and (url := next((values[name] for name in endpoint.url_env if name in values), None)):
                own = values | {"key": key, "key_tail": key[-20:], "url": url}
                variables |= expand(endpoint.env, own)
                _seed_home(folder, endpoint.home, own)
        return variables

    def _sessions(self, inside: str, moves: Mapping[str, str], stack: ExitStack) -> Iterator[Mount]:
        """Conversations are kept by the policy's paths and not by its content, so they outlive an edit of it."""
        for path in self.agent.profile.sessions:
            folder = self._kept_folder(path, [os.path.realpath(layer.path) for layer in self.policy.layers])
            os.makedirs(folder, 0o700, exist_ok=True)
            os.chmod(folder, 0o700)
            if moves and self.agent.profile.sessions_by_cwd:
                stack.enter_context(_same_sessions(folder, self.cwd, relocated(self.cwd, moves)))
            yield Bind(folder, f"{inside}/{path}", True)

    def _shared(self, inside: str, environ: Mapping[str, str]) -> Iterator[Mount]:
        for path in filter(None, (self.agent.profile.instructions, *self.agent.profile.share)):
            from sandboxrun.agents.settings import SharingBounds, shared_mounts

            bounds = SharingBounds(
                os.path.realpath(home := home_folder(environ)), self.location.repo, self.location.state
            )
            yield from shared_mounts(f"{home}/{path}", f"{inside}/{path}", bounds)

    def _with_feedback(self, own: Mount | None, target: str, run: RunFolder) -> Bind:
        """Mount the user's own instructions with the feedback added to their end."""
        text = head(own.source, _MAX_INSTRUCTION_BYTES) + b"\n\n" if isinstance(own, Bind) else b""
        source = f"{run.scratch}/instructions"
        durable.replace(source, text + self.feedback.encode(errors="replace"), sync=False)
        return Bind(source, target)


@contextmanager
def _kept_home(folder: str) -> Iterator[str]:
    """The first of the folder's homes that no run is using: a live one could swap what we prepare in it."""
    with ExitStack() as stack:
        for number in count():
            slot = os.path.join(folder, str(number))
            os.makedirs(f"{slot}/home", 0o700, exist_ok=True)
            with suppress(BlockingIOError):
                stack.enter_context(locked(slot, wait=False))
                break
        os.chmod(f"{slot}/home", 0o700)
        yield f"{slot}/home"


@contextmanager
def _same_sessions(folder: str, cwd: str, moved: str) -> Iterator[None]:
    """Lets an agent that files its conversations by working folder find those of `cwd` from `moved`."""
    name, alias = _filed_as(cwd), f"{folder}/{_filed_as(moved)}"
    with suppress(FileExistsError):
        os.mkdir(f"{folder}/{name}", 0o700)
    with suppress(FileExistsError):
        os.symlink(name, alias)
    try:
        yield
    finally:
        with suppress(OSError):
            os.unlink(alias)


def _filed_as(path: str) -> str:
    """A long name is cut, and ends in the path's 31-fold hash in base 36."""
    units = memoryview(path.encode("utf-16-le", "surrogatepass")).cast("H")
    name = re.sub("[^A-Za-z0-9]", "-", "".join(map(chr, units)))
    if len(name) <= _LONGEST_NAME:
        return name
    number, digits = reduce(lambda total, unit: (total * 31 + unit) % 2**32, units, 0), ""
    number = min(number, 2**32 - number)
    while number:
        number, digit = divmod(number, 36)
        digits = "0123456789abcdefghijklmnopqrstuvwxyz"[digit] + digits
    return f"{name[:_LONGEST_NAME]}-{digits}"


def _seed_home(home: str, seeds: Seeds, variables: Mapping[str, str]) -> None:
    for path, settings in seeds.items():
        from sandboxrun.agents.settings import updated  # a command that is no agent has no seeds

        put_file(home, path, updated(path, get_file(home, path), expand(settings, variables)))


def _restore(folder: str, path: str, content: bytes | None) -> None:
    """Put back what a mount point displaced."""
    with suppress(OSError):
        put_file(folder, path, content)
