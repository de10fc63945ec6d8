"""Toolchains as data: a user's own profile, mistakes in one, and the hints for what no profile shows."""

import re
import shlex

import pytest

from sandboxrun.errors import PolicyError
from sandboxrun.sandbox.toolchains import profile
from sandboxrun.sandbox.toolchains.view import VisibleTools, mounts_hint
from tests.support.box import NARROW, ROOT, SECRET, snapshot

OWN = ".config/sandboxrun/toolchains/zig.yaml"
ZIG = """version: 1
folders: [.zig/sdk-*]
caches:
  .cache/zig: {secrets: [log*], without_overlay: {link: true, copy: [index]}}
secrets: [.zig/sdk-1/licence]
moved_by: {.zig: ZIG_HOME}
settings: {.zig/zig.toml: [tools, more.kept]}
files: {.zigrc: 'port ${proxy_port}'}
env:
  pass: [ZIG_TARGET]
  set: {ZIG_CA: '${certificates}', ZIG_TMP: '${tmp}'}
  prepend: {ZIG_FLAGS: [-ours]}
"""


def test_a_users_profile_needs_no_code(each):
    settings = f"tools = 1\nnote = '{SECRET}'\n[more]\nkept = 2\nother = '{SECRET}'\n"
    files = {"moved/sdk-1/a": "sdk\n", ".cache/zig/a/b": "warm\n", ".cache/zig/index": "", "moved/zig.toml": settings}
    files |= dict.fromkeys(["moved/sdk-1/licence", "moved/other", ".cache/zig/logins"], SECRET)
    each.write(files | {OWN: ZIG}, each.home)
    before = snapshot(each.home)
    script = f"""cd; cat .zig/sdk-1/a .cache/zig/a/b; echo new | tee .cache/zig/index .cache/zig/a/c $ZIG_TMP/a
        echo $ZIG_TARGET $ZIG_FLAGS ${{ZIG_CA-none}}; grep -c 'port [0-9]' .zigrc; grep = .zig/zig.toml
        cat {each.home}/moved/other .zig/sdk-1/licence .cache/zig/logins || grep -Rsl {SECRET} . || true"""
    env = {"ZIG_HOME": f"{each.home}/moved", "ZIG_TARGET": "arm"}
    result = each.lands(script, NARROW + "env: {set: {ZIG_FLAGS: -mine}}\n", env=env)
    assert result.out == "sdk\nwarm\nnew\narm -ours -mine none\n1\ntools = 1\nkept = 2\n"
    assert snapshot(each.home) == before


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("folder: [a]", "did you mean 'folders'"),
        ("folders: [~/a]", "plain relative path"),
        ("caches: {../a: {}}", "plain relative path"),
        ("env: {set: {A: '${HOME}'}}", "did you mean 'home'"),
        ("env: {set: {A: '${home'}}", "closing"),
        ("settings: {a.json: [b]}", "TOML"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, line, advice):
    (tmp_path / OWN).parent.mkdir(parents=True)
    (tmp_path / OWN).write_text(f"version: 1\n{line}\n")
    with pytest.raises(PolicyError) as caught:
        profile.load_toolchains({"HOME": str(tmp_path)}, str(tmp_path))
    assert "zig.yaml:2" in caught.value.message and advice in caught.value.message + caught.value.hint


def test_the_manuals_example_loads():
    example = (ROOT / "docs/toolchains.md").read_text().partition("```yml\n")[2].partition("```")[0]
    assert profile.read_document(example.encode(), "zig.yaml", profile.Toolchain)[0].caches


def test_profiles_are_parsed_again_only_after_a_change(tmp_path, monkeypatch):
    environ, own = {"HOME": str(tmp_path)}, (tmp_path / OWN).with_name("maven.yaml")
    first = profile.load_toolchains(environ, str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(profile, "read_document", None)
        assert profile.load_toolchains(environ, str(tmp_path)) == first
    own.parent.mkdir(parents=True)
    own.write_text("version: 1\n")
    [changed] = [each for each in profile.load_toolchains(environ, str(tmp_path)) if each not in first]
    assert not changed.caches and ".m2/settings.xml" in changed.secrets


def test_processors_and_browsers_are_visible_but_a_browsers_profile_is_not(each):
    each.write({"chromium-1/chrome": "browser\n", "mcp-chrome/Cookies": SECRET}, each.home / ".cache/ms-playwright")
    script = "cat /sys/devices/system/cpu/possible >&2; cat ~/.cache/ms-playwright/*/*"
    assert each.lands(script).out == "browser\n"


def test_a_linked_node_modules_is_explained_and_the_hint_lifts_the_block(each):
    each.write({"other/node_modules/pad/index.js": "7\n"}, each.root)
    each.sh("ln -s ../other/node_modules .")
    result = each.run("cat node_modules/pad/index.js", None)
    [note] = [note for note in result.report["notes"] if "links to" in note]
    assert result.code and note.endswith(f"sandboxrun allow mount {each.root}/other/node_modules")
    follow_hint(each, result)
    result = each.lands("cat node_modules/pad/index.js", None)
    assert result.out == "7\n" and "links to" not in result.err


def follow_hint(box, result):
    assert box.cli(*shlex.split(re.search("to allow it: sandboxrun (.*)", result.err)[1])).code == 0


def test_the_hint_for_a_missing_interpreter_lifts_the_block(each):
    each.sh(f"mkdir ~/sdk; cp /bin/sh ~/sdk/shell; printf '#!{each.home}/sdk/shell\\necho ran' > run; chmod +x run")
    result = each.run(["./run"], None)
    assert result.code == 126 and f"sandboxrun allow mount {each.home}/sdk/shell\n" in result.err
    follow_hint(each, result)
    assert each.lands(["./run"], None).out == "ran\n"


def test_a_folder_above_a_hidden_key_can_be_listed(each):
    files = {"bin/go": "", "pkg/tool/a": "", "src/crypto/a.go": "", "src/crypto/x509/.env": SECRET}
    each.write(files, go := each.root / "go")
    script = f"ls {go}/src/crypto | grep go; cat {go}/src/crypto/x509/.env || true"
    assert each.lands(script, env={"PATH": f"{go}/bin:/usr/bin:/bin"}).out == "a.go\n"


def test_under_landlock_the_settings_above_the_workspace_are_empty(make_box):
    box = make_box("--isolation", "landlock")
    box.write({".yarnrc.yml": SECRET, ".cargo/config.toml": SECRET, "other": SECRET}, box.root)
    script = f"cat {box.root}/.yarnrc.yml {box.root}/.cargo/config.toml; ! cat {box.root}/other"
    assert box.lands(script).out == ""


def test_the_archives_that_yarn_has_recorded_are_copied_and_the_others_linked(make_box):
    box = make_box("--isolation", "bwrap", "--workspace", "copy")
    box.write({"used.zip": "a", "other.zip": "b"}, box.home / ".yarn/berry/cache")
    box.write({"yarn.lock": "", ".pnp.cjs": '"../home/.yarn/berry/cache/used.zip/node_modules/"'})
    assert box.lands("cd ~/.yarn/berry/cache; test -L other.zip; test ! -L used.zip; cat used.zip").out == "a"


def test_no_hint_offers_secrets_or_settings(box):
    programs = ["sdk/bin/tool", "config/tool", "keys/tool"]
    box.write(dict.fromkeys([*programs, "sdk/lib/a", "sdk/etc/deep/.env"], "#!/bin/sh\n"), box.home)
    box.sh("chmod -R +x ~; ln -s ~/keys node_modules")
    places = {"private": frozenset({f"{box.home}/keys"}), "config": f"{box.home}/config"}
    view = VisibleTools(str(box.home), str(box.repo), str(box.state), **places)
    hint = mounts_hint(view, [f"{box.home}/{program}" for program in programs])
    assert [part.split(";")[0] for part in hint.split("allow mount ")[1:]] == [
        f"{box.home}/sdk/bin/tool",
        f"{box.home}/sdk/lib",
    ]
    assert "install the packages" in box.lands("true", None).err
