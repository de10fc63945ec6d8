"""Setting up an agent's private home: its settings, its conversations, the user's instructions and its login."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

from msgspec import Struct

from sandboxrun import log
from sandboxrun.agents.endpoints import Endpoint, HomeSettings
from sandboxrun.agents.profile import Agent, expand
from sandboxrun.fs import durable
from sandboxrun.fs.durable import locked
from sandboxrun.fs.host import head
from sandboxrun.fs.paths import relocated
from sandboxrun.linux.mounts import RUNTIME_FOLDER, Bind, Mount, Text
from sandboxrun.network.plan import NetworkPlan
from sandboxrun.policy.schema import Policy
from sandboxrun.repo.state import Location, RunFolder, home_folder
from sandboxrun.sandbox.home import Home, empty_home, get_file, home_inside, put_file
from sandboxrun.secrets.detectors import KnownSecrets

_LONGEST_NAME = 200
_FEEDBACK_FILE = f"{RUNTIME_FOLDER}/feedback"
_MAX_INSTRUCTION_BYTES = 1 << 22


class AgentHome(Struct, frozen=True, kw_only=True):
    """Everything that decides what an agent finds in its home."""

    agent: Agent
    endpoints: tuple[Endpoint, ...]  # those that the run can use
    login: bytes | None  # the agent's file of credentials, with placeholders, if the run uses a login
    policy: Policy
    location: Location
    cwd: str
    network: NetworkPlan
    known_secrets: Callable[[], KnownSecrets]
    feedback: str = ""  # why the previous attempt was refused
    turn_port: int | None = None  # where the agent signals its turns, on the loopback inside

    @contextmanager
    def open(self, environ: Mapping[str, str], run: RunFolder, moves: Mapping[str, str]) -> Iterator[Home]:
        profile = self.agent.profile
        is_kept = self.policy.home.value == "keep"
        with ExitStack() as stack:
            if is_kept:
                folder = _lock_unused_home(self._kept_folder([layer.values for layer in self.policy.layers]), stack)
            else:
                folder = stack.enter_context(empty_home(environ, run, moves)).folder
            inside = home_inside(folder, environ, moves)
            repo, cwd = relocated(self.location.repo, moves), relocated(self.cwd, moves)
            values = self.network.variables | {"repo": repo, "cwd": cwd, "home": inside}
            record = f"{os.path.dirname(folder)}/carried.json" if is_kept else None
            scripts, left_out = self._carry(folder, inside, environ, moves, record) if profile.carry else ([], [])
            variables = self._configure(folder, environ, values)
            mounts = [
                *(self._session_mounts(inside, moves, stack) if is_kept else ()),
                *self._shared_mounts(inside, environ),
                *scripts,
                *self._system_settings(),
            ]
            if profile.turns:
                from sandboxrun.agents.turns import install_hooks, remove_hooks

                if self.turn_port is None:
                    remove_hooks(profile.turns, folder, values)
                else:
                    script, hook_variables = install_hooks(profile.turns, folder, self.turn_port, values)
                    mounts.append(script)
                    variables |= hook_variables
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
                    if profile.instructions_env:
                        variables[profile.instructions_env] = target
            if profile.login:
                put_file(folder, profile.login.file, self.login)
            note = f"to go on with an earlier conversation under Landlock, {profile.resume_hint}"
            notes: tuple[str, ...] = (note,) if is_kept and moves and profile.resume_hint else ()
            if profile.carry:
                notes += stack.enter_context(_said_once(f"{self.location.folder}/{self.agent.name}.left-out", left_out))
            yield Home(folder, inside, variables, tuple(mounts), notes)

    def _carry(
        self, folder: str, inside: str, environ: Mapping[str, str], moves: Mapping[str, str], record: str | None
    ) -> tuple[list[Mount], list[str]]:
        """Write the user's own settings. Return the mounts of their scripts, and notes on what was left out."""
        from sandboxrun.agents.carried import write_carried
        from sandboxrun.agents.carrying import Selection, read_user_files
        from sandboxrun.agents.commands import Commands
        from sandboxrun.agents.screening import Screen
        from sandboxrun.agents.settings import SharingBounds

        profile, home, repo = self.agent.profile, home_folder(environ), self.location.repo
        files = list(read_user_files(profile.carry, home, repo))
        commands = Commands(
            profile=profile,
            policy=self.policy,
            network=self.network,
            environ=environ,
            bounds=SharingBounds(os.path.realpath(home), repo, self.location.state),
            screen=Screen(self.known_secrets() if files else KnownSecrets(), (file.content for file in files)),
            inside=inside,
        )
        moved = {repo: relocated(repo, moves), f"{home}/{profile.folder}": f"{inside}/{profile.folder}"}
        selection = Selection(commands, repo, {old: new for old, new in moved.items() if old != new})
        for file in files:
            selection.add(file)
        write_carried(folder, selection.settings, record)
        notes = [f"{self.agent.name} runs without {note}" for note in dict.fromkeys(selection.notes)]
        return list(commands.mounts.values()), notes

    def _system_settings(self) -> Iterator[Mount]:
        profile = self.agent.profile
        for_turns = profile.turns.etc if profile.turns and self.turn_port is not None else {}
        if profile.etc or for_turns:
            from sandboxrun.agents.settings import system_settings

            yield from system_settings(profile.etc, for_turns)

    def _kept_folder(self, *identity: object) -> str:
        digest = hashlib.sha256(repr(identity).encode()).hexdigest()
        return f"{self.location.folder}/homes/{self.agent.name}-{digest[:16]}"

    def _configure(self, folder: str, environ: Mapping[str, str], values: dict[str, str]) -> dict[str, str]:
        """Write the agent's settings, and return its variables."""
        profile = self.agent.profile
        variables: dict[str, str] = expand(profile.env.set, values)
        variables |= {name: environ[name] for name in profile.env.pass_ if name in environ}
        _write_settings(folder, profile.home, values)
        for endpoint in self.endpoints:
            key = next((values[name] for name in endpoint.keys if name in values), "")
            url = next((values[name] for name in endpoint.url_env if name in values), None)
            if url and (key or endpoint.when):
                own = values | {"key": key, "key_tail": key[-20:], "url": url}
                variables |= expand(endpoint.env, own)
                _write_settings(folder, endpoint.home, own)
        return variables

    def _session_mounts(self, inside: str, moves: Mapping[str, str], stack: ExitStack) -> Iterator[Mount]:
        """Mount the conversation folders. They are keyed by the policy's paths, so they outlive an edit of it."""
        for path in self.agent.profile.sessions:
            folder = self._kept_folder(path, [os.path.realpath(layer.path) for layer in self.policy.layers])
            os.makedirs(folder, 0o700, exist_ok=True)
            os.chmod(folder, 0o700)
            if moves and self.agent.profile.sessions_by_cwd:
                stack.enter_context(_linked_sessions(folder, self.cwd, relocated(self.cwd, moves)))
            yield Bind(folder, f"{inside}/{path}", True)

    def _shared_mounts(self, inside: str, environ: Mapping[str, str]) -> Iterator[Mount]:
        for path in filter(None, (self.agent.profile.instructions, *self.agent.profile.share)):
            from sandboxrun.agents.settings import SharingBounds, shared_mounts

            home = home_folder(environ)
            bounds = SharingBounds(os.path.realpath(home), self.location.repo, self.location.state)
            yield from shared_mounts(f"{home}/{path}", f"{inside}/{path}", bounds)

    def _with_feedback(self, own: Mount | None, target: str, run: RunFolder) -> Bind:
        """Mount the user's own instructions with the feedback added to their end."""
        text = head(own.source, _MAX_INSTRUCTION_BYTES) + b"\n\n" if isinstance(own, Bind) else b""
        source = f"{run.scratch}/instructions"
        durable.replace(source, text + self.feedback.encode(errors="replace"), sync=False)
        return Bind(source, target)


def _lock_unused_home(folder: str, stack: ExitStack) -> str:
    """Lock and return the first home in the folder that no run is using. A live run could swap what we write there."""
    for number in count():
        slot = os.path.join(folder, str(number))
        os.makedirs(f"{slot}/home", 0o700, exist_ok=True)
        with suppress(BlockingIOError):  # another run holds the lock
            stack.enter_context(locked(slot, wait=False))
            break
    os.chmod(f"{slot}/home", 0o700)
    return f"{slot}/home"


@contextmanager
def _said_once(record: str, notes: list[str]) -> Iterator[tuple[str, ...]]:
    """Yield the notes unless they are those of the last run. A sandbox that fails to start has not said them."""
    from sandboxrun.agents.carried import is_recorded, save_record

    yield () if is_recorded(record, sorted(notes)) else tuple(notes)
    with log.best_effort("record what was left out"):
        save_record(record, sorted(notes))


@contextmanager
def _linked_sessions(folder: str, cwd: str, moved: str) -> Iterator[None]:
    """Let an agent that stores its conversations by working folder find those of `cwd` when it runs in `moved`."""
    name, alias = _session_folder_name(cwd), f"{folder}/{_session_folder_name(moved)}"
    with suppress(FileExistsError):
        os.mkdir(f"{folder}/{name}", 0o700)
    with suppress(FileExistsError):
        os.symlink(name, alias)
    try:
        yield
    finally:
        with log.best_effort("remove the link to the conversations"):
            os.unlink(alias)


def _session_folder_name(path: str) -> str:
    """Name a path's folder as the agent does. A long name is cut, and ends in the path's Java-style hash in base 36."""
    units = memoryview(path.encode("utf-16-le", "surrogatepass")).cast("H")
    name = re.sub("[^A-Za-z0-9]", "-", "".join(map(chr, units)))
    if len(name) <= _LONGEST_NAME:
        return name
    number, digits = 0, ""
    for unit in units:
        number = (number * 31 + unit) % 2**32
    number = min(number, 2**32 - number)
    while number:
        number, digit = divmod(number, 36)
        digits = "0123456789abcdefghijklmnopqrstuvwxyz"[digit] + digits
    return f"{name[:_LONGEST_NAME]}-{digits}"


def _write_settings(home: str, files: HomeSettings, variables: Mapping[str, str]) -> None:
    for path, settings in files.items():
        from sandboxrun.agents.settings import updated  # only agents have settings, so a plain run skips this

        put_file(home, path, updated(path, get_file(home, path), expand(settings, variables)))


def _restore(folder: str, path: str, content: bytes | None) -> None:
    """Put back the file that a mount point displaced."""
    with log.best_effort(f"restore {path} in the private home"):
        put_file(folder, path, content)
