"""Which of the repository's files a shell command names. Nothing is run, so the answers are estimates."""

import os
import re
from collections.abc import Iterator

from sandboxrun.fs.paths import is_within, name_of

_INTERPRETERS = (
    r"(ba|da|z|k|fi)?sh|(python|pypy|ruby|perl|php|lua)[\d.]*|node(js)?|deno|bun|tsx|ts-node(-esm)?|zx|jiti|esno"
    r"|babel-node|vite-node|pwsh|Rscript|java|[gm]?awk|source|\."
)
# After these words comes another command.
_PREFIXES = r"run|exec|env|cross-env|command|sudo|time|nohup|xargs|npx|if|then|elif|else|do|while|!|\{"
_DATA = r"(?i).*\.(json|toml|ya?ml|cfg|ini|md|txt|xml|lock)|(.*/)?(GNU)?makefile"
_MAX_FOLDERS = 20
_IMPLIED_ENDINGS = ("", ".js", ".cjs", ".mjs", ".ts", "/index.js", ".py", "/__main__.py")
# These take what they run from the project in the current folder, without naming a file.
_PROJECT_RUNNERS = (
    r"g?make|just|task|rake|npm|npx|pnpm|pnpx|yarn|bunx?|deno|uv|poetry|pipenv|pdm|hatch|pixi|tox|nox|bundle|composer"
    r"|cargo|go|mvn|gradle|dotnet|mix|mise|direnv|nix|nix-shell|pre-commit"
)
_KNOWN_FILTER = r"""["']?([\w./-]*git[- ](?:lfs|crypt))["']? (?:clean|smudge|filter-process|diff)(?: [\w%=-]+)*"""


def simple_commands(text: str, home: str) -> list[list[str]]:
    """Split shell text into commands and words. A variable that starts a path is taken for the current folder."""
    text = re.sub(r"""(?m)^[ \t]*#.*|["']|\\\n""", "", text)
    text = re.sub(r"(?:(?<!\S)~|\$HOME|\$\{HOME\})(?=/)", lambda _: home, text)
    text = re.sub(r"(?:\$\([^()]*\)|`[^`]*`|\$\{[^{}]*\}|\$\w+)(?=/)", ".", text)
    return [words for command in re.split(r"[\n;&|()`]", text) if (words := command.split())]


def scripts_of(text: str, home: str) -> set[str]:
    """Return each path at which shell text may run a script. Files that it only passes to a program are left out."""
    folders, scripts = {""}, set[str]()
    for words in simple_commands(text, home):
        if words[0] == "cd" and len(folders) < _MAX_FOLDERS:
            folders.add(words[-1])
        scripts.update(_run_by(words))
    # A name with a space is one word only within its quotes.
    scripts.update(re.findall(r"""["']([\w.-]+/[\w./-]* [\w ./-]*\.\w+)["']""", text))
    return {os.path.join(folder, s) for s in scripts if not re.fullmatch(_DATA, s) for folder in folders}


def _run_by(words: list[str]) -> Iterator[str]:
    is_due, is_interpreted = True, False
    for before, word in zip(["", *words], words, strict=False):
        if word.startswith("-") or re.match(r"\w+=", word):
            if is_due and "/" in (value := word.rpartition("=")[2]):
                yield value
            continue
        if is_due and is_interpreted:
            yield from _spellings(word.replace(".", "/") if before == "-m" else word)
        elif is_due and ("/" in word or "." in word.strip(".")):
            yield word
        if re.fullmatch(_INTERPRETERS, name_of(word)) and (is_due or word != "."):
            is_due = is_interpreted = True
        elif re.fullmatch(_PREFIXES, word):
            is_due = True
        else:  # the script may still follow the value of an option
            is_due = is_due and before.startswith("-") and before not in ("-m", "-c")


def _spellings(word: str) -> list[str]:
    return [word] if "." in name_of(word) else [word + ending for ending in _IMPLIED_ENDINGS]


def is_writable_by_runs(path: str, repo: str) -> bool:
    """Tell whether a path of the host, or a link on the way to it, lies in the repository and outside any .git."""
    places = [os.path.realpath(path)]
    while path != (folder := os.path.dirname(path)):
        if os.path.islink(path):
            places.append(os.path.join(os.path.realpath(folder), name_of(path)))
        path = folder
    return any(is_within(place, repo) and ".git" not in place[len(repo) :].split("/") for place in places)


def is_known_filter(command: str) -> bool:
    """Tell whether the command is a plain call of Git LFS or git-crypt, whose arguments name no file to run."""
    return bool(re.fullmatch(_KNOWN_FILTER, command))


def may_run_repository_code(command: str, cwd: str, repo: str, home: str, search_path: str) -> bool:
    """Tell whether a command names anything that a run could have written. In doubt, the answer is yes."""
    commands = simple_commands(command, home)
    if is_known_filter(command):
        commands = [commands[0][:1]]
    words = {part for words in commands for word in words for part in re.split("[=<>]", word) if part}
    if any(re.fullmatch(_PROJECT_RUNNERS, name_of(word)) for word in words):
        return True
    names = {*words, *scripts_of(command, home), *re.findall(r'"([^"]+)"', command), *re.findall("'([^']+)'", command)}
    paths = (os.path.join(cwd, name) for name in names if name.strip("./"))
    if any(os.path.lexists(path) and is_writable_by_runs(path, repo) for path in paths):
        return True
    for word in (word for word in words if "/" not in word):
        found = [path for folder in search_path.split(":") if os.path.isfile(path := os.path.join(cwd, folder, word))]
        trusted = [path for path in found if not is_writable_by_runs(os.path.dirname(path), repo)]
        if found and (not trusted or is_writable_by_runs(trusted[0], repo)):
            return True
    return False
