"""Only litter is deleted. Ignored files move with their folder, and work that does not land can be fetched."""

import re
import shlex

import pytest

from tests.support.box import WIDE

WEB = {
    ".gitignore": "node_modules\n.env\ndist/\n",
    "web/package.json": "{}\n",
    "web/node_modules/pad/index.js": "7\n",
    "web/node_modules/pad/.travis.yml": "{}\n",
    "web/dist/out.js": "built\n",
}


@pytest.fixture
def web(each):
    each.write(WEB)
    each.sh("ln -s /usr/bin/env web/node_modules/tool; touch -d @1000 web/dist/out.js")
    each.sh("git add web .gitignore; git commit -qm web")
    return each


def follow_note(box, result, start):
    [note] = [note for note in result.report["notes"] if f": {start}" in note]
    box.sh(note[note.index(f": {start}") + 2 :])


def test_source_beside_a_virtualenv_lands(each):
    each.sh("python3 -m venv --without-pip src")
    each.lands("echo x | tee src/new.py src/lib/util.py; python3 -m venv --without-pip t; echo x > t/main.py", WIDE)
    assert all(map(each.has, ("src/new.py", "src/lib/util.py", "t/main.py"))) and not each.has("t/bin")


def test_a_script_in_a_virtualenv_is_kept_and_its_own_files_are_not_mentioned(box):
    script = "for v in .venv tool; do python3 -m venv --without-pip $v; echo work > $v/bin/mine; done"
    assert box.lands(script, WIDE).report["left_behind"] == {"tool/bin/mine": True}
    assert box.cli("apply", "last", "--only", "tool/bin/mine").code == 0 and box.read("tool/bin/mine") == "work\n"


def test_a_marker_without_an_interpreter_is_an_ordinary_file(box):
    box.lands("mkdir -p sample/bin; echo x | tee sample/pyvenv.cfg sample/bin/run", WIDE)
    assert box.has("sample/pyvenv.cfg") and box.has("sample/bin/run")


@pytest.mark.parametrize(
    "move", ["git mv web app", "cp -r web app; rm -r web", "mv web app; echo x >> app/package.json"]
)
def test_ignored_files_move_with_their_folder_as_they_are_on_the_host(web, move):
    among = "echo run | tee app/dist/out.js app/dist/new.js app/node_modules/new; rm app/node_modules/pad/index.js"
    web.lands(f"{move}; {among}", WIDE)
    assert (web.read("app/node_modules/pad/index.js"), web.read("app/dist/out.js")) == ("7\n", "built\n")
    assert (web.repo / "app/dist/out.js").stat().st_mtime == 1000 and web.has("app/node_modules/tool")
    assert not any(map(web.has, ("web", "app/dist/new.js", "app/node_modules/new")))
    assert [path.read_text() for path in web.state.glob("repos/*/runs/*/set-aside/app/dist/out.js")] == ["run\n"]
    assert web.cli("undo", "last").code == 0 and web.read("web/dist/out.js") == "built\n" and not web.has("app")


def test_shared_packages_move_too(web):
    web.write({f"web/node_modules/big/{number}": "" for number in range(2000)})
    web.lands("mv web app", WIDE)
    assert not (web.repo / "app/node_modules/pad").is_symlink() and web.has("app/node_modules/big/1999")


def test_hidden_files_do_not_move_and_the_summary_says_so(web):
    web.write({"web/.env": "A=b\n"})
    assert "web/.env  hidden, so it did not move to app" in web.lands("git mv web app", WIDE).err
    assert web.sh("ls -A web") == ".env\n" and web.has("app/dist/out.js") and not web.has("app/.env")


@pytest.mark.parametrize("end", ["web", "app"])
def test_both_ends_of_a_move_are_judged(web, end):
    assert (
        f"{end}/dist/out.js" in web.stays_out("mv web app", f"write: {{allow: ['**'], deny: [/{end}/dist/]}}\n").blamed
    )


def test_the_permitted_part_of_a_move_deletes_nothing(web):
    web.stays_out("mv web app", "write: {allow: [web/]}\n")
    web.cli("apply", "last", "--only-allowed")
    assert web.has("web/package.json") and web.has("web/node_modules/pad/index.js")


def test_ignored_output_comes_with_a_command_that_fetches_it(box):
    result = box.lands("mkdir dist; echo work > 'dist/a b'", WIDE)
    assert box.cli(*shlex.split(re.search("next: sandboxrun (.*)", result.err)[1])).code == 0 and box.has("dist/a b")
    follow_note(box, box.lands("echo work > 'a b.log'"), "cp")
    assert box.read("a b.log") == "work\n"


@pytest.mark.parametrize("options", ["", '-m "it\'s out"'])
def test_a_tag_comes_with_a_command_that_makes_it(box, options):
    follow_note(box, box.lands(f"git tag {options} v1.0"), "git tag")
    assert box.sh("git tag -n") == ("v1.0            it's out\n" if options else "v1.0            start\n")


@pytest.mark.parametrize("policy", [WIDE, None])
@pytest.mark.parametrize("is_at_home", [False, True])
def test_work_beside_the_repository_comes_with_a_command_that_fetches_it(box, policy, is_at_home):
    if is_at_home:
        box.repo = box.repo.rename(box.home / "repo")
    follow_note(box, box.lands("mkdir ../side ~/.cache; echo work | tee ../side/a ~/.cache/a", policy), "cp")
    assert box.read("../side/a") == "work\n" and not box.lands("true", policy).report["notes"]


def test_several_files_in_an_ignored_folder_are_named_by_that_folder(box):
    box.write({"dist/sub/old": ""})
    result = box.lands("echo x | tee dist/a dist/sub/b", WIDE)
    assert result.report["left_behind"] == {"dist": True}
    assert box.cli("apply", "last", "--only", "dist").code == 0 and box.has("dist/a") and box.has("dist/sub/b")
    assert "left behind" not in (shown := box.cli("show", "last")).out + shown.err and shown.code == 0
