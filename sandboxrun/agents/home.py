"""Setting up an agent's private home: its settings, its conversations, the user's instructions and its login."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.agents.endpoints import Endpoint
from sandboxrun.agents.profile import NO_AGENT, Agent, expand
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
lazy from sandboxrun.agents.carried import said_once, write_carried
lazy from sandboxrun.agents.carrying import Selection, read_user_files
lazy from sandboxrun.agents.commands import Commands
lazy from sandboxrun.agents.screening import Screen
lazy from sandboxrun.agents.sessions import linked_sessions
lazy from sandboxrun.agents.settings import SharingBounds, shared_mounts, system_settings, write_settings
lazy from sandboxrun.agents.turns import install_hooks, remove_hooks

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
        with ExitStack() as stack:
            if self._is_kept:
                folder = _lock_unused_home(self._kept_folder([layer.values for layer in self.policy.layers]), stack)
            else:
                folder = stack.enter_context(empty_home(environ, run, moves)).folder
            home = Home(folder, home_inside(folder, environ, moves))
            if self.agent is not NO_AGENT:
                home = self._with_settings(home, environ, moves, stack)
                home = self._with_instructions(home, run, stack)
            if self.feedback:
                text = Text(os.fsencode(self.feedback), _FEEDBACK_FILE)
                home = _extended(home, {"SANDBOXRUN_FEEDBACK": _FEEDBACK_FILE}, [text])
            yield home

    @property
    def _is_kept(self) -> bool:
        return self.policy.home.value == "keep"

    def _with_settings(
        self, home: Home, environ: Mapping[str, str], moves: Mapping[str, str], stack: ExitStack
    ) -> Home:
        """Write the user's own settings, then the profile's on top of them, and then the hooks and the login."""
        profile, user_home = self.agent.profile, home_folder(environ)
        bounds = SharingBounds(os.path.realpath(user_home), self.location.repo, self.location.state)
        repo, cwd = relocated(self.location.repo, moves), relocated(self.cwd, moves)
        values = self.network.variables | {"repo": repo, "cwd": cwd, "home": home.inside}
        mounts = list(self._session_mounts(home.inside, moves, stack)) if self._is_kept else []
        for path in filter(None, (profile.instructions, *profile.share)):
            mounts += shared_mounts(f"{user_home}/{path}", f"{home.inside}/{path}", bounds)
        note = f"to go on with an earlier conversation under Landlock, {profile.resume_hint}"
        home = _extended(home, {}, mounts, [note] if self._is_kept and moves and profile.resume_hint else [])
        if profile.carry:
            home = self._with_carried(home, environ, moves, bounds, stack)
        home, etc = _extended(home, self._configure(home.folder, environ, values)), [profile.etc]
        if profile.turns and self.turn_port is not None:
            script, variables = install_hooks(profile.turns, home.folder, self.turn_port, values)
            home, etc = _extended(home, variables, [script]), [*etc, profile.turns.etc]
        elif profile.turns:
            remove_hooks(profile.turns, home.folder, values)
        if profile.login:
            put_file(home.folder, profile.login.file, self.login)
        return _extended(home, {}, system_settings(*etc))

    def _with_carried(
        self,
        home: Home,
        environ: Mapping[str, str],
        moves: Mapping[str, str],
        bounds: SharingBounds,
        stack: ExitStack,
    ) -> Home:
        """Write the user's own settings. Add the mounts of their scripts, and notes on what was left out."""
        profile, user_home, repo = self.agent.profile, home_folder(environ), self.location.repo
        files = list(read_user_files(profile.carry, user_home, repo))
        commands = Commands(
            profile=profile,
            policy=self.policy,
            network=self.network,
            environ=environ,
            bounds=bounds,
            screen=Screen(self.known_secrets() if files else KnownSecrets(), (file.content for file in files)),
            inside=home.inside,
        )
        moved = {repo: relocated(repo, moves), f"{user_home}/{profile.folder}": f"{home.inside}/{profile.folder}"}
        selection = Selection(commands, repo, {old: new for old, new in moved.items() if old != new})
        for file in files:
            selection.add(file)
        record = f"{os.path.dirname(home.folder)}/carried.json" if self._is_kept else None
        write_carried(home.folder, selection.settings, record)
        notes = [f"{self.agent.name} runs without {note}" for note in dict.fromkeys(selection.notes)]
        unsaid = stack.enter_context(said_once(f"{self.location.folder}/{self.agent.name}.left-out", notes))
        return _extended(home, {}, commands.mounts.values(), unsaid)

    def _with_instructions(self, home: Home, run: RunFolder, stack: ExitStack) -> Home:
        """Point the agent to the user's own instructions, and add the feedback to their end."""
        profile = self.agent.profile
        target = f"{home.inside}/{profile.instructions}"
        own = next((mount for mount in home.mounts if mount.target == target), None)
        if not (profile.instructions and (own or self.feedback)):
            return home
        stack.callback(_restore, home.folder, profile.instructions, get_file(home.folder, profile.instructions) or None)
        if self.feedback:
            text = head(own.source, _MAX_INSTRUCTION_BYTES) + b"\n\n" if isinstance(own, Bind) else b""
            source = f"{run.scratch}/instructions"
            durable.replace(source, text + self.feedback.encode(errors="replace"), sync=False)
            home = replace(home, mounts=(*(mount for mount in home.mounts if mount is not own), Bind(source, target)))
        return _extended(home, {profile.instructions_env: target}) if profile.instructions_env else home

    def _kept_folder(self, *identity: object) -> str:
        digest = hashlib.sha256(repr(identity).encode()).hexdigest()
        return f"{self.location.folder}/homes/{self.agent.name}-{digest[:16]}"

    def _configure(self, folder: str, environ: Mapping[str, str], values: dict[str, str]) -> dict[str, str]:
        """Write the agent's settings, and return its variables."""
        profile = self.agent.profile
        variables: dict[str, str] = expand(profile.env.set, values)
        variables |= {name: environ[name] for name in profile.env.pass_ if name in environ}
        write_settings(folder, profile.home, values)
        for endpoint in self.endpoints:
            key = next((values[name] for name in endpoint.keys if name in values), "")
            url = next((values[name] for name in endpoint.url_env if name in values), None)
            if url and (key or endpoint.when):
                own = values | {"key": key, "key_tail": key[-20:], "url": url}
                variables |= expand(endpoint.env, own)
                write_settings(folder, endpoint.home, own)
        return variables

    def _session_mounts(self, inside: str, moves: Mapping[str, str], stack: ExitStack) -> Iterator[Mount]:
        """Mount the conversation folders. They are keyed by the policy's paths, so they outlive an edit of it."""
        for path in self.agent.profile.sessions:
            folder = self._kept_folder(path, [os.path.realpath(layer.path) for layer in self.policy.layers])
            os.makedirs(folder, 0o700, exist_ok=True)
            os.chmod(folder, 0o700)
            if moves and self.agent.profile.sessions_by_cwd:
                stack.enter_context(linked_sessions(folder, self.cwd, relocated(self.cwd, moves)))
            yield Bind(folder, f"{inside}/{path}", True)


def _extended(home: Home, variables: dict[str, str], mounts: Iterable[Mount] = (), notes: Iterable[str] = ()) -> Home:
    return Home(home.folder, home.inside, home.variables | variables, (*home.mounts, *mounts), (*home.notes, *notes))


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


def _restore(folder: str, path: str, content: bytes | None) -> None:
    """Put back the file that a mount point displaced."""
    with log.best_effort(f"restore {path} in the private home"):
        put_file(folder, path, content)
