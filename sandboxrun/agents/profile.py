"""What an agent needs in order to work inside. The data is in profiles/, and in the user's agents folder."""

import os
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from sandboxrun.errors import PolicyError
from sandboxrun.policy.document import nearest, read_document
from sandboxrun.policy.layers import Policy
from sandboxrun.policy.load import config_folder, read_file
from sandboxrun.policy.schema import Env, Patterns, Variable


class Endpoint(Struct, frozen=True):
    keys: tuple[Variable, ...]  # each one that is set becomes a placeholder
    url_env: Variable  # names another upstream outside, and the gateway inside
    upstream: str


class Profile(Struct, frozen=True):
    version: Literal[1]
    endpoints: tuple[Endpoint, ...] = ()
    env: Env = Env()
    home: dict[str, dict[str, Any]] = {}  # settings to merge into JSON files of the private home
    discard: Patterns = ()


class Agent(Struct, frozen=True):
    name: str
    profile: Profile


NO_AGENT = Agent("none", Profile(1))


def find_agent(policy: Policy, command: str, environ: Mapping[str, str]) -> Agent:
    choice = policy.choice("agent", strict="none", default="auto")
    name = os.path.basename(command) if choice == "auto" else choice
    files = profile_files(environ)
    if choice == "none" or (choice == "auto" and name not in files):
        return NO_AGENT
    if name not in files:
        problem = f"{policy.base.source('agent')}: agent: there is no profile '{name}'"
        raise PolicyError(problem, nearest(name, ["auto", "none", *sorted(files)]))
    return Agent(name, read_document(read_file(files[name]), files[name], Profile)[0])


def profile_files(environ: Mapping[str, str]) -> dict[str, str]:
    folders = (os.path.join(os.path.dirname(__file__), "profiles"), os.path.join(config_folder(environ), "agents"))
    return {
        file.removesuffix(".yaml"): os.path.join(folder, file)
        for folder in filter(os.path.isdir, folders)
        for file in os.listdir(folder)
        if file.endswith(".yaml")
    }
