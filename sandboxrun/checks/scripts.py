"""Finding the scripts and other files that a check depends on, as far as its command line shows them."""

import posixpath
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby, pairwise

from sandboxrun.policy.items import Check

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_INTERPRETERS = (*_SHELLS, ".", "source", "python", "node", "ruby", "perl", "php", "lua", "tsx")
_WRAPPERS = ("env", "exec", "time", "timeout", "nice", "command", "npx", "if", "then", "else", "do", "!", "{")
_RUNNERS = ("uv", "poetry", "pipenv", "go", "deno", "bun")  # followed by `run`
_TAKE_A_VALUE = ("-o", "-eo", "-euo", "-W", "-X")
_BUILD_FILES = {
    "make": ("GNUmakefile", "makefile", "Makefile"),
    "just": ("justfile", "Justfile", ".justfile"),
    **dict.fromkeys(("npm", "pnpm", "yarn"), ("package.json", ".npmrc")),
}


def scripts_of(check: Check) -> list[str]:
    """Return the patterns of the files that a check depends on."""
    named = {posixpath.normpath(path) for path in _scripts(check.run)}
    inside = sorted(path for path in named if path != "." and not path.startswith(("/", "..")))
    return [*check.scripts, *inside, *([check.schema] if isinstance(check.schema, str) else [])]


def _scripts(argv: Sequence[str]) -> Iterator[str]:
    if not argv:
        return
    program, rest = re.sub(r"(?<=python)[\d.]+$", "", posixpath.basename(argv[0])), argv[1:]
    if "/" in argv[0] and "=" not in argv[0]:
        yield argv[0]
    if program in _WRAPPERS or re.match(r"-|\w+=|[\d.]+[smh]?$(?<!\.)", argv[0]):
        yield from _scripts(rest)
    elif program in _RUNNERS and rest and rest[0] == "run":
        yield from _operands(rest[1:])[:1]
        yield from _scripts(rest[1:])
    elif program in _BUILD_FILES:
        options = dict(pairwise(rest))
        recipes = [options["-f"]] if "-f" in options else _BUILD_FILES[program]
        yield from (posixpath.join(options.get("-C", ""), recipe) for recipe in recipes)
    elif program in _INTERPRETERS:
        yield from _interpreted(program, rest)


def _operands(words: Sequence[str]) -> list[str]:
    return [word for last, word in pairwise(("", *words)) if not word.startswith("-") and last not in _TAKE_A_VALUE]


def _interpreted(program: str, words: Sequence[str]) -> Iterator[str]:
    if not (operands := _operands(words)):
        return
    script, flags = operands[0], words[: words.index(operands[0])]
    if program in _SHELLS and any(re.fullmatch(r"-[a-z]*c[a-z]*", flag) for flag in flags):
        yield from _in_shell(script)
    elif program == "python" and "-m" in flags:
        yield from (f"{script.replace('.', '/')}.py", f"{script.replace('.', '/')}/", *_shadowing(""))
    elif program == "python" and "-c" in flags:
        yield from _shadowing("")
    elif program == "python":
        yield from (script, *_shadowing(posixpath.dirname(script)))
    elif program in _SHELLS or {"-e", "-p", "--eval"}.isdisjoint(flags):
        yield script


def _shadowing(folder: str) -> Iterator[str]:
    """Yield the files in a folder that Python would import in place of its standard library."""
    for name in sys.stdlib_module_names:
        yield from (posixpath.join(folder, name + ending) for ending in (".py", ".pyc", "/__init__.py"))


def _in_shell(script: str) -> Iterator[str]:
    folder = ""
    lexer = shlex.shlex(script, posix=True, punctuation_chars="();|&\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    with suppress(ValueError):  # the shell will complain of an open quote
        for is_separator, group in groupby(lexer, lambda word: not word.strip("();|&\n")):
            words = [] if is_separator else list(group)
            if words[:1] == ["cd"]:
                folder = posixpath.join(folder, *words[1:2])
            for path in _scripts(words):
                yield from (path, posixpath.join(folder, path))  # a subshell may have undone the `cd`
