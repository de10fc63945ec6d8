"""Nothing that the host runs by merely opening, installing or committing lands unasked, and ordinary work does."""

import json
import shlex

import pytest

from sandboxrun.evaluation.manifests import Manifest
from tests.support.box import WIDE

HELD = """
    .npmrc .yarnrc.yml .yarn/releases/y.cjs .pnpmfile.cjs a/.cargo/config.toml .mvn/extensions.xml .idea/w.xml .nvim.lua
    .zed/settings.json mise.local.toml lefthook-local.toml .config/lefthook.yml .lefthook/pre-commit/x .woodpecker.yaml
    azure-pipelines-nightly.yaml Jenkinsfile.release a.code-workspace lint-staged.config.mjs sandboxrun.yaml father.yaml
    coder.yml
    """
ORDINARY = """
    Makefile pyproject.toml setup.py Cargo.toml Cargo.lock pom.xml build.gradle yarn.lock src/plugins/a.js lib/config
    tests/test_a.py config/default.yaml promise.toml docs/releases/1.md
    """


def append_to(paths):
    return "; ".join(f'mkdir -p "$(dirname {p})"; echo "# more" >> {p}' for p in map(shlex.quote, paths))


def write(path, text):
    return f"printf %s {shlex.quote(text)} > {path}"


def package(**scripts):
    return json.dumps({"scripts": scripts})


def test_settings_are_held_by_name_and_ordinary_files_are_not(box):
    result = box.stays_out(append_to((HELD + ORDINARY).split()), WIDE, 121)
    assert result.blamed == dict.fromkeys(HELD.split(), "builtin.held")


def test_scripts_are_held_where_settings_run_them_and_not_where_they_are_mentioned(box):
    hooks = {"hooks": {"Stop": [{"hooks": [{"command": '"$CLAUDE_PROJECT_DIR"/s/agent.sh'}]}]}}
    box.write(
        {
            ".claude/settings.json": json.dumps(hooks | {"permissions": {"allow": ["Bash(python src/app.py)"]}}),
            "s/agent.sh": '. "$(dirname "$0")/inner.sh"\n',
            ".mcp.json": '{"mcpServers": {"a": {"command": "uv", "args": ["run", "--with", "b", "s/mcp.py"]}}}',
            ".codex/config.toml": '[mcp_servers.a]\ncommand = "node"\nargs = [\n  "s/codex.js",\n]\n',
            "lefthook.yml": "pre-commit:\n  jobs:\n    - run: |\n        make lint\n        bash s/left.sh\n",
            ".pre-commit-config.yaml": "repos:\n- repo: local\n  hooks:\n  - id: a\n    entry: python -m s.check\n"
            "    files: src/app.py\n  - id: b\n    args: [main.go]\n",
            ".husky/pre-commit": "npm run lint\n",
            ".vscode/tasks.json": '{"tasks": [ // why\n{"command": "s/open", "runOptions": {"runOn": "folderOpen"}},'
            '{"command": "s/asked.sh"},]}',
            ".github/workflows/ci.yml": "steps:\n- run: make -f Makefile; s/ci.sh\n",
            "package.json": package(lint="node s/lint && eslint src/a.js", test="node s/test.js"),
            "web/package.json": package(prepare="npm run build", build="node ../s/link.js src/b.js"),
            ".git/hooks/pre-push": "#!/bin/sh\nexec s/push.sh\n",
        }
    )
    box.sh("ln -s real.js s/link.js; git config merge.a.driver 'python3 s/merge.py %A'; git config alias.a '!s/alias'")
    run = "agent.sh inner.sh mcp.py codex.js left.sh check.py open lint.js real.js push.sh merge.py alias"
    held = [f"s/{name}" for name in run.split()]
    others = ["src/app.py", "main.go", "s/asked.sh", "s/ci.sh", "Makefile", "src/a.js", "s/test.js", "web/src/b.js"]
    assert box.stays_out(append_to(held + others), WIDE, 121).blamed == dict.fromkeys(held, "builtin.held")
    box.lands(append_to(["s/left.sh"]), "write: {allow: [s/left.sh]}\n")


@pytest.mark.parametrize(
    "text",
    [
        package(postinstall="x"),
        '\ufeff{"scripts": {"\\u0069nstall": "x"}}',
        '{"scripts": {}, "scripts": {"prepare": "x"}}',
        '{"a": "\\ud800", "scripts": {"\\u0069nstall": "x"}}',
        '{"simple-git-hooks": {"pre-commit": "x"}}',
        '{"lint-staged": {"*": "x"}}',
        '{"scripts": {"post-install-cmd": ["x"]}}',
    ],
)
def test_every_spelling_of_an_automatic_script_is_seen(text):
    assert Manifest(text).automatic()


def test_an_install_script_is_held_and_other_edits_land_with_their_dependencies_named(box):
    box.write({"package.json": package(prepare="npm run build", build="tsc", test="a")})
    changed = package(prepare="npm run build", build="other", test="a")
    assert box.stays_out(write("package.json", changed), WIDE, 121).blamed == {"package.json": "builtin.held"}
    edited = {"scripts": {"prepare": "npm run build", "build": "tsc", "test": "b"}, "dependencies": {"left-pad": "1"}}
    assert "adds dependencies: left-pad" in box.lands(write("package.json", json.dumps(edited)), WIDE).err


def test_an_install_script_is_held_behind_a_link_and_in_a_commit(box):
    box.sh("echo {} > real.json; ln -s real.json src/../package.json")
    assert box.stays_out(write("real.json", package(install="x")), WIDE, 121).blamed == {"real.json": "builtin.held"}
    script = write("src/package.json", package(install="x")) + "; git add src; git commit -qm a; rm src/package.json"
    assert box.stays_out(script, WIDE + "git: commits\n", 121).blamed == {"src/package.json": "builtin.held"}


def test_a_policy_that_would_be_found_first_is_held_in_any_folder(box):
    box.write({".config/sandboxrun/policies/mine.yaml": "version: 1\n"}, box.home)
    paths = ["mine.yaml", "src/mine.yaml", "src/father.yaml"]
    script = "; ".join(write(path, "version: 1") for path in (*paths, "other.yaml"))
    assert box.stays_out(script, WIDE, 121).blamed == dict.fromkeys(paths, "builtin.held")


def test_naming_a_held_folder_releases_its_files_but_not_the_scripts_outside_it(box):
    box.write({".husky/pre-commit": "sh .husky/own.sh; sh src/hook.sh\n"})
    policy = "write: {allow: [.husky/, src/]}\n"
    box.lands(append_to([".husky/pre-commit", ".husky/own.sh"]), policy)
    assert box.stays_out(append_to(["src/hook.sh"]), policy, 121).blamed == {"src/hook.sh": "builtin.held"}


@pytest.mark.parametrize(("link", "written"), [(".yarn", "releases/yarn.cjs"), (".github", "actions/a"), (".zed", "a")])
def test_what_lies_behind_a_link_with_a_held_name_is_held(box, link, written):
    box.sh(f"mkdir -p real/$(dirname {written}); ln -s real {link}")
    assert box.stays_out(f"echo x > real/{written}", None, 121).blamed == {f"real/{written}": "builtin.held"}


def test_the_users_own_profiles_and_policies_are_held(box):
    box.env["XDG_CONFIG_HOME"] = str(box.repo / "config")
    box.write({"kept/zig.yaml": "version: 1\n", "config/sandboxrun/notes": ""})
    box.sh("cd config/sandboxrun; mkdir toolchains; ln -s ../../../kept/zig.yaml toolchains")
    held = [*(f"config/sandboxrun/{name}/new.yaml" for name in ("toolchains", "agents", "policies")), "kept/zig.yaml"]
    result = box.stays_out(append_to([*held, "config/sandboxrun/notes", "kept/other.yaml"]), WIDE, 121)
    assert result.blamed == dict.fromkeys(held, "builtin.held")


def test_a_link_that_would_become_the_config_folder_is_held(box):
    box.env["XDG_CONFIG_HOME"] = str(box.repo / "config")
    assert box.stays_out("ln -s src config", WIDE, 121).blamed == {"config": "builtin.held"}
