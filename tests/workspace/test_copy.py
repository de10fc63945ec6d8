"""The copy workspace: shared packages, repointed virtualenvs, and deletion in the background."""

import os
import shutil

import pytest

from tests.support.box import SECRET, WIDE, snapshot

BULK = {f"bulk/f{number}.js": "" for number in range(2000)}


@pytest.fixture
def box(make_box):
    return make_box("--workspace", "copy")


@pytest.fixture(params=["bwrap", "landlock"])
def either(make_box, request):
    return make_box("--workspace", "copy", "--isolation", request.param)


def install(box):
    packages = {
        "a/index.js": "module.exports = require('@s/b') + 1",
        "@s/b/index.js": "module.exports = 1",
        "plugin/index.js": "module.exports = require('own').x",
        "plugin/package.json": '{"peerDependencies": {"own": "*"}}',
        "leaky/index.js": "",
        "leaky/.env": f"TOKEN={SECRET}\n",
        "leaky/.ssh/key": SECRET,
        ".cache/old": "",
    }
    box.write(BULK | packages, box.repo / "node_modules")
    box.write({"src/node_modules/c/index.js": "module.exports = require('a') + 1", "lib/index.js": "exports.x = 7"})
    box.sh("ln -s ../lib node_modules/own; echo node_modules/ >> .gitignore; git add .gitignore lib; git commit -qm x")


def test_shared_packages_are_read_only_and_show_no_secret(either):
    install(either)
    script = """
        test -L node_modules/a; test ! -e node_modules/leaky/.env; test -z "$(git status --porcelain)"
        if echo x >> node_modules/a/index.js || chmod 600 node_modules/a/index.js; then exit 1; fi
        cat node_modules/a/../leaky/.env node_modules/a/../leaky/.ssh/key || true
    """
    result = either.stays_out(script, WIDE + "hide: [/vault/]\n", code=0)
    assert SECRET not in result.out
    assert (result.report["changes"], result.report["discarded"]) == ([], [])


def test_a_secret_that_the_host_adds_to_a_shared_package_stops_the_run(either):
    install(either)
    process = either.paused("echo x > bots/a", "sleep 20; cat node_modules/a/.env")
    either.write({"node_modules/a/.env": f"TOKEN={SECRET}\n"})
    result = either.finish(process, "go\n")
    assert result.code != 0 and SECRET not in result.out and "node_modules/a/.env appeared" in result.err
    assert not either.has("bots/a") and "+x" in either.cli("diff", "last").out


def test_other_changes_of_the_host_do_not_stop_a_run_that_shares_packages(either):
    install(either)
    result = either.during("echo x > bots/a", "touch node_modules/a/new.js lib/.env", "sleep 1; test ! -e lib/.env")
    assert result.code == 0 and either.has("bots/a"), result.err


@pytest.mark.skipif(not shutil.which("node", path="/usr/local/bin:/usr/bin"), reason="needs node")
def test_node_resolves_shared_hoisted_and_workspace_packages(either):
    install(either)
    assert either.lands("""cd src; node -p 'require("c") + require("plugin")'""", WIDE).out == "10\n"


def test_packages_can_be_replaced_and_the_hosts_stay(box):
    install(box)
    box.stays_out("touch node_modules/.cache/new; rm -r node_modules; mkdir -p node_modules/a", WIDE, code=0)


def test_what_package_managers_cannot_use_through_a_link_is_copied(box):
    box.sh("python3 -m venv --without-pip .venv; printf '.venv/\\nnode_modules/\\n' >> .gitignore")
    site = next(box.repo.glob(".venv/lib/*/site-packages")).relative_to(box.repo)
    copied = [f"{site}/a-1.dist-info", "node_modules/.pnpm/a@1", ".yarn/unplugged/a/node_modules/a"]
    box.write({f"{folder}/file": "" for folder in copied})
    box.write(BULK, box.repo / site)
    box.lands(f"test -L {site}/bulk; for folder in {' '.join(copied)}; do test ! -L $folder; done", WIDE)


def test_packages_that_are_tracked_or_named_are_copied(box):
    install(box)
    box.lands("echo 1 > node_modules/a/index.js", "write: {allow: [node_modules/a/index.js]}\n")
    assert box.read("node_modules/a/index.js") == "1\n"
    box.sh("git add -f node_modules/a")
    box.lands("echo 2 > node_modules/a/index.js", WIDE)
    assert box.read("node_modules/a/index.js") == "2\n"


def test_a_virtualenv_uses_the_workspaces_code(either):
    either.sh("python3 -m venv --without-pip .venv; echo .venv/ >> .gitignore; ln -s $PWD/src/app.py link")
    site = next(either.repo.glob(".venv/lib/*/site-packages"))
    either.write(BULK | {"app.pth": f"{either.repo}/src\n", "dep/__init__.py": ""}, site)
    either.write({".venv/bin/tool": f"#!{either.repo}/.venv/bin/python\nimport app, dep\n"})
    either.sh("chmod +x .venv/bin/tool")
    before = snapshot(either.repo / ".venv")
    result = either.lands("echo 'print(2)' > link; mv link l; mv l link; . .venv/bin/activate; tool", WIDE)
    assert (result.out, result.report["isolation"]) == ("2\n", either.flags[-1])
    assert [change["path"] for change in result.report["changes"]] == ["src/app.py"]
    assert snapshot(either.repo / ".venv") == before


def test_modes_survive_the_umask(box):
    box.sh("chmod 666 main.go; chmod 444 README.md")
    assert box.lands("stat -c %a main.go README.md").out == "666\n444\n"


def test_a_large_copy_is_deleted_and_gc_clears_abandoned_trash(box):
    box.write(BULK)
    box.lands("mkdir -p node_modules/x/y; ln -s $PWD/bulk node_modules/link; chmod 0 node_modules/x", WIDE)
    folder = next(box.state.glob("**/runs")).parent
    box.write({"trash-0/file": ""}, folder)
    assert box.cli("gc").code == 0
    assert not list(folder.glob("trash*")) and not list(box.state.glob("**/f1.js"))
    assert len(os.listdir(box.repo / "bulk")) == len(BULK)
