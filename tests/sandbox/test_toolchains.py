"""Toolchains and caches in scratch homes: what runs inside, and what stays out of sight."""

import os
import re
import shutil
import socket
import time

import pytest

from sandboxrun.sandbox.toolchains import listings
from sandboxrun.sandbox.toolchains.credentials import NPM_CACHE, find_credentials
from sandboxrun.sandbox.toolchains.view import VisibleTools, mounts_hint
from tests.support.box import NARROW, SECRET, snapshot

PYTHON = os.path.realpath("/usr/bin/python3")
SAYS_RAN = "#!/bin/sh\necho ran\n"
SHOWS_LIB = '#!/bin/sh\ncat "$(dirname "$(readlink -f "$0")")/../lib/data"\n'


def install(box, files, *folders):
    """Files under the home, scripts executable, and these of its folders first on PATH."""
    box.write(files, box.home)
    for name, text in files.items():
        if text.startswith("#!"):
            (box.home / name).chmod(0o755)
    box.env["PATH"] = ":".join([*(str(box.home / folder) for folder in folders), "/usr/bin", "/bin"])


def output(box, command, policy=NARROW, **options):
    """What the command prints, once a search of all that it sees of the box has found no secret."""
    result = box.lands(f"{command}; grep -rsl {SECRET} {box.root} || true", policy, **options)
    assert "worked on a copy" not in result.err
    return result.out


def make_python(prefix):
    library = f"lib/{os.path.basename(PYTHON)}"
    (prefix / "bin").mkdir(parents=True)
    (prefix / library).mkdir(parents=True)
    shutil.copy(PYTHON, prefix / "bin/python3")
    for name in os.listdir(f"/usr/{library}"):
        if name != "sitecustomize.py":
            (prefix / library / name).symlink_to(f"/usr/{library}/{name}")
    (prefix / "pip.conf").write_text(SECRET)
    return prefix / "bin/python3"


def test_only_the_programs_of_a_loose_folder_are_shown(each):
    beside = dict.fromkeys(["bin/.env", "bin/token.txt", "bin/keys/api", "bin/marked", "lib/notes"], SECRET)
    install(each, {"bin/tool": SAYS_RAN, "bin/deploy.env": f"#!/bin/sh\n{SECRET}", **beside}, "bin")
    each.sh("chmod +x ~/bin/marked; ln -s ../lib/notes ~/bin/notes; ln -s ../lib ~/bin/folder")
    assert output(each, "tool; ls -A ~/bin; ! touch ~/bin/new ~/bin/tool") == "ran\ntool\n"


def test_a_script_that_holds_a_credential_is_hidden_unless_it_is_the_command(each):
    files = {
        "bin/deploy": f"#!/bin/sh\nexport API_TOKEN='{SECRET}'\n",
        "dotfiles/notify": f"#!/bin/sh\nDB_PASSWORD={SECRET}\necho ran\n",
        "bin/wraps": '#!/bin/sh\nexec "$HOME/dotfiles/notify"\n',
        "bin/asks": '#!/usr/bin/python3\nAPI_KEY = sys.argv[1]\nTOKEN = args.token\nSECRET = os.getenv("S3")\n',
        "bin/reads": '#!/bin/sh\nTOKEN=$(cat ~/token2)\nSSH_KEY=~/.ssh/id_ed25519\nPASSWORD="${1:-}"\n',
    }
    install(each, files, "bin")
    each.sh("ln -s ../dotfiles/notify ~/bin/notify")
    assert output(each, "ls ~/bin; ! cat ~/dotfiles/notify") == "asks\nreads\nwraps\n"
    assert "mounts" not in each.run("env deploy").err
    assert each.lands(["notify"]).out == "ran\n"
    assert each.lands("notify", "mounts: [~/bin/notify]\n").out == "ran\n"


def test_a_wrapper_reaches_a_package_on_path_and_one_that_it_names(each):
    version = ".nvm/versions/node/v20.0.0"
    files = {
        f"{version}/lib/node_modules/agent/bin/cli": SHOWS_LIB,
        f"{version}/lib/node_modules/agent/lib/data": "package\n",
        f"{version}/etc/npmrc": SECRET,
        "apps/x/bin/x": SHOWS_LIB,
        "apps/x/lib/data": "named\n",
        "apps/x/lib/.env": SECRET,
        "apps/x/settings": SECRET,
        "wrapper": '#!/bin/sh\nagent\nexec "$HOME/apps/x/bin/x"\n',
    }
    install(each, files, f"{version}/bin")
    each.sh(f"mkdir ~/{version}/bin; ln -s ../lib/node_modules/agent/bin/cli ~/{version}/bin/agent")
    assert each.lands([str(each.home / "wrapper")]).out == "package\nnamed\n"
    shutil.copy(each.home / "wrapper", each.home / version / "bin/other")
    assert output(each, "agent") == "package\n"


def test_a_tool_in_a_virtualenv_runs_on_its_base_interpreter(each):
    python = make_python(each.home / "pythons/3")
    each.sh(f"{python} -m venv --without-pip ~/tools/a; mkdir -p ~/.local/bin; ln -s ~/tools/a/bin/a ~/.local/bin")
    script = f"#!{each.home}/tools/a/bin/python\nimport sys\nprint(sys.prefix, sys.base_prefix)"
    install(each, {"tools/a/bin/a": script, "tools/a/pip.conf": SECRET, "tools/key": SECRET}, ".local/bin")
    assert (
        each.lands(
            [f"{each.home}/tools/a/bin/python", "-c", "import sys; print(sys.prefix)"], env={"PATH": "/usr/bin"}
        ).out
        == f"{each.home}/tools/a\n"
    )
    assert output(each, "a") == f"{each.home}/tools/a {each.home}/pythons/3\n"


def test_the_repositorys_virtualenv_finds_its_interpreter(each):
    each.sh(f"{make_python(each.home / 'pythons/3')} -m venv --without-pip .venv")
    assert output(each, ".venv/bin/python -c 'import sys; print(sys.base_prefix)'") == f"{each.home}/pythons/3\n"


def test_nothing_in_the_repository_widens_the_view(box):
    install(box, {"other/bin/python": f"#!/bin/sh\n#{SECRET}", "other/lib/node_modules/a": SECRET})
    box.write(
        {".venv/pyvenv.cfg": f"home = {box.home}/other/bin\n", "run": f"#!/bin/sh\nexec {box.home}/other/bin/python"}
    )
    box.sh("mkdir .venv/bin; ln -s ~/other/bin/python .venv/bin; ln -s ~/other/bin tools; chmod +x run")
    assert output(box, "true", env={"PATH": f"{box.repo}/.venv/bin:{box.repo}/tools:/usr/bin:/bin"}) == ""
    assert box.run(["./run"]).code == 127


def test_broad_and_relative_path_entries_show_nothing(box):
    install(box, dict.fromkeys(["top", ".local/share/top", "near/top"], f"#!/bin/sh\n#{SECRET}"))
    entries = [box.home, box.home / ".local/share", box.root, box.state, "/", "/tmp", "", ".", "../home/near"]
    assert output(box, "ls -A ~", env={"PATH": ":".join(map(str, [*entries, "/usr/bin", "/bin"]))}) == ""


LAYOUTS = {
    "pyenv": (
        ".pyenv/shims",
        {".pyenv/libexec/pyenv": "#!/bin/sh\nexec ~/.pyenv/versions/$(cat ~/.pyenv/version)/bin/tool",
         ".pyenv/shims/tool": "#!/bin/sh\nexec ~/.pyenv/libexec/pyenv", ".pyenv/version": "3",
         ".pyenv/versions/3/bin/tool": SAYS_RAN, ".pyenv/versions/3/lib/python3/os.py": ""},
        [".pyenv/versions/3/pip.conf", ".pyenv/notes"],
    ),
    "rustup": (
        ".cargo/bin",
        {".cargo/bin/tool": "#!/bin/sh\nmkdir ~/.rustup/tmp && ~/.rustup/toolchains/a/bin/tool",
         ".rustup/toolchains/a/bin/tool": SAYS_RAN},
        [".cargo/credentials.toml", ".cargo/config.toml"],
    ),
    "conda": (
        "conda/condabin conda/envs/a/bin",
        {"conda/condabin/conda": SAYS_RAN, "conda/envs/a/bin/tool": SHOWS_LIB, "conda/envs/a/lib/data": "ran\n"},
        ["conda/.condarc", "conda/conda-meta/history", "conda/pkgs/urls.txt", "conda/envs/a/conda-meta/state",
         "conda/envs/a/etc/conda/activate.d/keys.sh", "conda/envs/b/notes"],
    ),
    "go": (
        "sdk/go/bin",
        {"sdk/go/bin/tool": "#!/bin/sh\n~/sdk/go/pkg/tool/compile", "sdk/go/pkg/tool/compile": SAYS_RAN},
        ["sdk/go/.netrc", "sdk/notes"],
    ),
    "homebrew": (
        "brew/bin",
        {"brew/bin/tool": "#!/bin/sh\n~/brew/Cellar/a/1/bin/a", "brew/Cellar/a/1/bin/a": SAYS_RAN},
        ["brew/etc/npmrc", "brew/var/db/data"],
    ),
}  # fmt: skip


def test_known_installs_run_without_their_credentials(each):
    entries = []
    for name, (folders, files, secrets) in LAYOUTS.items():
        renamed = {
            path.replace(f"{folders.split()[-1]}/tool", f"{folders.split()[-1]}/{name}"): text
            for path, text in files.items()
        }
        entries += folders.split()
        install(each, renamed | dict.fromkeys(secrets, SECRET), *entries)
    assert output(each, "; ".join(LAYOUTS)) == "ran\n" * len(LAYOUTS)


def test_a_home_that_is_a_link_and_holds_the_state_and_the_repository(each):
    install(each, {"bin/tool": SAYS_RAN, "bin/key": SECRET, ".cache/pip/a": ""})
    each.sh("mv ../repo ~; ln -s home ../link", cwd=each.home)
    each.repo = each.home / "repo"
    env = {"HOME": f"{each.root}/link", "SANDBOXRUN_STATE_DIR": f"{each.home}/.local/state/sandboxrun"}
    assert output(each, "tool", env=env | {"PATH": f"{each.root}/link/bin:/usr/bin:/bin"}) == "ran\n"


def test_caches_are_warm_and_writable_and_the_hosts_are_never_written(box):
    places = [".cache/pip", ".cache/uv", ".npm/_cacache", ".cargo/registry"]
    secrets = dict.fromkeys(
        [".npm/_logs/a", ".cache/other/a", ".cache/uv/git-v0/a", "gopath/pkg/mod/cache/vcs/a"], SECRET
    )
    install(box, {f"{place}/a": "warm\n" for place in [*places, "gopath/pkg/mod"]} | secrets)
    before = snapshot(box.home)
    script = f"cd; for d in {' '.join(places)} go/pkg/mod; do cat $d/a; echo new > $d/a; touch $d/b; done"
    assert output(box, script, env={"GOPATH": f"{box.home}/gopath"}) == "warm\n" * 5
    assert snapshot(box.home) == before


def test_no_socket_or_fifo_is_usable_through_a_mount(each):
    install(each, {"app/bin/tool": SAYS_RAN, "app/lib/deep/a": "", "data/deep/a": ""}, "app/bin")
    probe = """
import os, socket, sys
for folder in sys.argv[1:]:
    assert os.path.exists(folder + "/a")
    assert socket.socket(socket.AF_UNIX).connect_ex(folder + "/s")
    try: os.write(os.open(folder + "/f", os.O_WRONLY | os.O_NONBLOCK), b"x")
    except OSError: pass
"""
    folders = [each.home / "app/lib/deep", each.home / "data/deep"]
    servers, readers = [socket.socket(socket.AF_UNIX) for _ in folders], []
    for folder, server in zip(folders, servers, strict=True):
        server.bind(str(folder / "s"))
        server.listen()
        os.mkfifo(folder / "f")
        readers.append(os.open(folder / "f", os.O_RDONLY | os.O_NONBLOCK))
    each.lands(["python3", "-c", probe, *map(str, folders)], NARROW + "mounts: [~/data]\n")
    for server, reader in zip(servers, readers, strict=True):
        assert os.read(reader, 1) == b""
        os.close(reader)
        server.close()


@pytest.mark.parametrize("listed", ["~/data/f", "~/gone", "~"])
def test_a_mount_that_cannot_be_given_stops_the_run(box, listed):
    box.sh("mkdir ~/data; mkfifo ~/data/f")
    assert "mounts" in box.stays_out("true", NARROW + f"mounts: ['{listed}']\n", code=125).err


def test_a_listed_folder_is_shown_whole_but_for_its_secrets(each):
    install(each, {"bin/tool": SAYS_RAN, "bin/helper.sh": "helper\n", "bin/.env": SECRET}, "bin")
    assert output(each, "cat ~/bin/helper.sh", NARROW + "mounts: [~/bin]\n") == "helper\n"


def test_a_listed_folder_that_holds_the_repository_shows_only_the_workspace(each):
    each.sh("mkdir work; mv repo work; echo near > work/near; echo x > work/.env; ln -s work alias", cwd=each.root)
    each.repo = each.root / "work/repo"
    assert (
        output(each, f"cat {each.root}/work/near", NARROW + f"mounts: [{each.root}/work, {each.root}/alias]\n")
        == "near\n"
    )


@pytest.mark.skipif(not os.path.exists("/usr/bin/java"), reason="Java is not installed")
def test_the_systems_java_finds_its_settings(box):
    assert "keystore.type" in output(box, "cat $(dirname $(readlink -f /usr/bin/java))/../conf/security/java.security")


def test_the_hint_names_a_mounts_line_that_is_enough(box):
    install(box, {"sdk/bin/tool": SHOWS_LIB, "sdk/lib/data": "ran\n", "lone": SAYS_RAN, ".ssh/rc": SAYS_RAN})
    box.write({"script": f"#!{box.home}/lone\n"})
    view = VisibleTools(str(box.home), str(box.repo), str(box.state))
    assert mounts_hint(view, ["/usr/bin/env", f"{box.home}/gone", f"{box.home}/.ssh/rc", "/a\0", "/" * 9000]) is None
    hint = mounts_hint(view, [f"{box.home}/sdk/bin/tool", f"{box.repo}/script"])
    assert re.findall(r"sandboxrun allow mount ([^;]+)", hint) == [f"{box.home}/sdk", f"{box.home}/lone"]
    line = "mounts: [~/sdk, ~/lone]"
    assert output(box, "~/sdk/bin/tool; ~/lone", f"{NARROW}{line}\n") == "ran\nran\n"


def test_a_listed_file_or_a_cache_may_lie_in_what_a_path_entry_leaves_out(each):
    pnpm = ".local/share/pnpm"
    files = {f"{pnpm}/tool": SAYS_RAN, f"{pnpm}/store/a": "", f"{pnpm}/more/a": "a\n", f"{pnpm}/more/b": SECRET}
    install(each, files, pnpm)
    assert output(each, f"tool; cat ~/{pnpm}/more/a", NARROW + f"mounts: [~/{pnpm}/more/a]\n") == "ran\na\n"


def test_a_listed_folder_never_shows_the_state(each):
    install(each, {".local/a": "", ".local/state/other": ""})
    env = {"SANDBOXRUN_STATE_DIR": f"{each.home}/.local/state/sandboxrun"}
    assert output(each, "ls ~/.local/state", NARROW + "mounts: [~/.local]\n", env=env) == "other\n"


def test_go_reads_its_downloads_without_an_overlay(make_box):
    box = make_box("--workspace", "copy")
    install(box, {"go/pkg/mod/cache/download/a": "warm\n"})
    assert output(box, 'first=${GOPROXY%%,*}; cat "${first#file://}/a"; mkdir -p ~/go/pkg/mod/b') == "warm\n"


def test_credentials_deep_in_tools_are_hidden_and_samples_are_not(each):
    key = f"-----BEGIN PRIVATE KEY-----\n{SECRET}"
    hidden = {"tool/lib/a/b/.env": SECRET, "tool/lib/a/.aws/config": SECRET, "tool/lib/a/tls.pem": key}
    hidden |= {"venv/bin/postactivate": SECRET, "venv/bin/activate.fish": f"set -gx DB_PASSWORD {SECRET}"}
    hidden |= {".npm/_cacache/index-v5/a/b/c": f'{{"key":"request-cache:http://u:{SECRET}@npm.test/a"}}'}
    shown = ["tool/lib/a/ca.pem", "tool/lib/a/credentials/a.py", "tool/lib/test/id_rsa", "go/go.env", "go/pkg/tool/a"]
    shown += ["venv/lib/python3/site-packages/a/.env", "tool/lib/node_modules/a/id_rsa"]
    each.sh(f"{PYTHON} -m venv --without-pip ~/venv; mkdir -p ~/go/bin")
    files = hidden | dict.fromkeys(shown, "a") | {"tool/bin/tool": SAYS_RAN}
    install(each, files, "tool/bin", "venv/bin", "go/bin")
    assert output(each, f"cd; cat {' '.join(shown)}; . venv/bin/activate; ls venv/bin/activate.csh >&2") == "a" * 7


def test_a_search_lists_only_the_folders_that_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(listings, "_SETTLED_NS", 0)
    for number in range(20):
        (tmp_path / f"top/{number}").mkdir(parents=True)
    seen = []

    def search(rules=""):
        seen.clear()
        cache = listings.Cache(str(tmp_path), "top", rules)
        return listings.search(f"{tmp_path}/top", cache, lambda it: seen.append(it.name) or it.is_file(), bool, 99)

    assert search() == [] and len(seen) == 20
    time.sleep(0.02)  # the clock of a filesystem is coarse
    (tmp_path / "top/7/key").touch()
    assert search() == [f"{tmp_path}/top/7/key"] and seen == ["key"]
    assert search() == [f"{tmp_path}/top/7/key"] and seen == []
    assert search("other rules") and len(seen) == 21


def test_a_new_npm_entry_is_found_in_a_folder_that_was_searched_before(box, monkeypatch):
    monkeypatch.setattr(listings, "_SETTLED_NS", 0)
    view, cache = VisibleTools(str(box.home), str(box.repo), str(box.state)), box.home / "cache"
    box.write({"tmp/a": "", "index-v5/a/b/public": "https://npm.test/@scope/a"}, cache)
    assert not list(find_credentials(view, {NPM_CACHE: str(cache)}))
    time.sleep(0.02)
    box.write({"tmp/b": "", "index-v5/a/b/private": "https://u:p@npm.test/a"}, cache)
    for _ in range(2):
        assert list(find_credentials(view, {NPM_CACHE: str(cache)})) == [f"{cache}/index-v5/a/b/private"]


def test_a_program_that_links_out_of_an_install_is_not_replaced_by_the_systems(box):
    files = {"env/conda-meta/a": "", "env/sdk/bin/id": SAYS_RAN, "env/sdk/notes": SECRET, "pkgs/a/uname": SAYS_RAN}
    install(box, files, "env/bin")
    box.sh("mkdir ~/env/bin; ln -s ../sdk/bin/id ~/pkgs/a/uname ~/env/bin")
    assert output(box, "id; uname") == "ran\nran\n"
