"""With no policy, credentials are out of reach, and harmless files with a secret's name are not."""

import pytest

from tests.support.box import SECRET, WIDE
from tests.support.servers import serve

KEY = "x" + SECRET
STORES = [
    "infra/terraform.tfstate", "infra/terraform.tfstate.backup", "prod.auto.tfvars", ".kube/config", "kubeconfig",
    ".docker/config.json", "config/master.key", "config/credentials/production.key", ".dev.vars", ".envs/.prod/.django",
    "my-service-account.json", "release.jks", "k8s/secrets.yaml", ".streamlit/secrets.toml", "local.settings.json",
]  # fmt: skip
SETTINGS = {
    ".npmrc": "fund=false\n//r.example.test/:_authToken={}\n",
    "web/.npmrc": "fund=false\r\nregistry=https://me:{}@r.example.test/\r\n",
    "tests/e2e/.npmrc": "fund=false\n_auth = {}\n",
    ".yarnrc.yml": 'fund: false\nnpmAuthIdent: "me:{}"\n',
    ".mcp.json": '{{"fund": 1,\n"a": {{"env": {{"apiKey": "{}"}}}}}}',
    ".cursor/mcp.json": '{{"fund": 1, "headers": {{"Authorization": "Bearer {}"}}}}',
    ".vscode/mcp.json": '{{"fund": 1, "args": ["--token", "{}"]}}',
    ".claude/settings.local.json": '{{"fund": 1, "allow": ["Bash(API_TOKEN={} make)"]}}',
    "config/database.yml": "fund: 1\nproduction:\n  password: {} # ours\n",
    "app/local_settings.py": 'fund = 1\nSECRET_KEY = "{}"\nPASSWORD = read_password()\n',
    "wp-config.php": "fund(); define( 'DB_PASSWORD', '{}' );",
    "config/mail.yml": "fund: 1\rsmtp:\r  password: {}\r",
    "nuget.config": '<fund /><add key="ClearTextPassword" value="{}" />',
}
HARMLESS = {
    ".env.test": "SECRET_KEY=test-secret-key\nDB_PASSWORD=password123\n",
    ".env.dist": "API_TOKEN=\n",
    ".env.ci": "",
    "example.env": "PORT=3000\n",
    "tests/app/.env": "FOO=env\n",
    ".aws/task-definition.json": '{"family": "web"}\n',
    "terraform.tfvars": 'region = "north"\n',
    "tests/key.pem": "-----BEGIN PRIVATE KEY-----\n",
    "settings/local.py": 'SECRET_KEY = "7c1e9b40d2a85f36aa"\n',
    "src/secrets.py": "import os\n",
}


@pytest.fixture(autouse=True)
def without_the_vault(make_box, request):
    """The vault holds the same value as .env, and no built-in rule hides it."""
    for name in {"box", "each"}.intersection(request.fixturenames):
        (request.getfixturevalue(name).repo / "vault/roles.yaml").unlink()


def commit(box, files):
    box.write(files)
    box.sh(f"git add -f {' '.join(files)}; git commit -qm more")


def test_the_files_of_well_known_tools_are_absent(each):
    each.write(dict.fromkeys(STORES, "anything\n"))
    assert each.lands(["sh", "-c", 'ls "$@" 2> /dev/null; true', "sh", *STORES], None).out == ""


def test_settings_keep_all_but_their_credentials(each):
    each.write({path: text.format(KEY) for path, text in SETTINGS.items()})
    result = each.lands(["grep", "-h", "", *SETTINGS], None)
    assert result.out.count("fund") == result.out.count("masked-1") == len(SETTINGS) and "canary" not in result.out
    assert result.report["outcome"] == "unchanged" and "read_password()" in result.out


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("terraform.tfvars", 'db_password = "{}"'),
        ("config/master.key", "{}"),
        (".npmrc", "//r.example.test/:_authToken={}"),
        (".env.local", "API_TOKEN=`{}`"),
        (".env.local", "API_TOKEN={}#note"),
        (".env.local", "A=1 API_TOKEN={}; export API_TOKEN"),
        (".env.local", "API_TOKEN=${{OTHER:-{}}}"),
    ],
)
def test_their_values_never_land_even_if_build_output_has_a_copy(box, path, text):
    value = "7c1e9b40d2a85f36aa"
    box.write({path: text.format(value) + "\n", "dist/app.js": value})
    assert box.stays_out("cat dist/app.js >> README.md", None).blamed == {"README.md": "builtin.secret"}


def test_an_edit_of_settings_is_held_and_gets_its_credential_back(each):
    each.write({".npmrc": SETTINGS[".npmrc"].format(KEY)})
    each.lands("touch .npmrc; cp .npmrc ~/a; mv ~/a .npmrc", None)
    assert each.stays_out("echo audit=false >> .npmrc", None, 121).report["findings"]
    assert "+audit=false" in (shown := each.cli("diff", "last").out) and "masked-1" in shown and KEY not in shown
    assert each.cli("export", "last", "-o", "../bundle").code == 120
    assert each.cli("apply", "last").code == 0
    assert each.read(".npmrc") == SETTINGS[".npmrc"].format(KEY) + "audit=false\n"
    assert KEY not in each.cli("diff", "last").out


@pytest.mark.parametrize(
    "edit", ["sed -i s/r.example/evil.example/ .npmrc", "tail -1 .npmrc | tee -a .npmrc", "cp .npmrc a"]
)
def test_a_placeholder_anywhere_else_is_refused(box, edit):
    box.write({".npmrc": SETTINGS[".npmrc"].format(KEY)})
    assert "builtin.placeholder" in {finding["rule"] for finding in box.stays_out(edit, None).report["findings"]}


def test_a_check_sees_placeholders_too(box):
    box.write({".npmrc": SETTINGS[".npmrc"].format(KEY)})
    policy = WIDE + "checks: [{run: [sh, -c, 'grep -q audit .npmrc && ! grep -q canary .npmrc']}]\n"
    box.stays_out("echo audit=false >> .npmrc", policy, 121)


def test_tracked_fixtures_are_visible_and_can_be_edited(each):
    commit(each, HARMLESS)
    assert each.lands(["cat", *HARMLESS], None).out == "".join(HARMLESS.values())
    each.lands("echo A=1 | tee -a .env.test tests/app/.env; git commit -qam more", WIDE + "git: commits\n")
    assert each.read("tests/app/.env") == "FOO=env\nA=1\n"


def test_a_fixture_is_hidden_once_it_is_changed_or_holds_a_credential(box):
    commit(box, HARMLESS | {"tests/live/.env": f"API_TOKEN={KEY}\n", "app/.env": "A=1\n"})
    box.write({".env.dist": "API_TOKEN=short\n", ".aws/credentials": "mine\n"})
    script = "ls -A .aws; ls .env.dist tests/live/.env app/.env 2> /dev/null; git status -s"
    assert box.lands(["sh", "-c", script], None).out == "task-definition.json\n"


def test_a_write_to_a_hidden_name_is_kept_and_the_rest_lands(each):
    result = each.lands("cp .env.example .env; mkdir .ssh; echo x > .ssh/config; echo x > a", None)
    assert each.has("a") and not each.has(".ssh") and each.read(".env") == f"TOKEN={SECRET}\n"
    assert "left behind: .env, .ssh" in result.err and each.cli("apply", "last", "--only", ".env").code == 120


def test_a_write_under_the_policys_own_hide_is_still_refused(box):
    box.stays_out("echo x > src/a.env", "write: {allow: ['**'], hidden: discard}\nhide: [/src/a.env]\n")


def test_a_password_that_is_the_projects_name_is_no_secret(box):
    box.repo = box.repo.rename(box.root / "shop_app")
    box.write({".env": "DATABASE_URL=postgres://shop_app:shop_app@localhost/shop_app\n"})
    box.lands("pwd > a", None)


@pytest.mark.parametrize("pause", ["0", "0.3"])
@pytest.mark.parametrize("path", ["src/.env", "new/deep/.env.local", "src/.npmrc"])
def test_a_secret_that_the_host_makes_meanwhile_never_lands(box, path, pause):
    process = box.paused(f"sleep {pause}", 'echo "$go" > a', None)
    box.write({path: "API_TOKEN=late-3f9a1c7e5b2d8046\n"})
    assert box.finish(process, "late-3f9a1c7e5b2d8046\n").blamed == {"a": "builtin.secret"}


def test_init_only_proposes_what_other_agents_ignore(box):
    box.write({".cursorignore": b"\xef\xbb\xbf# notes\r\nprivate/\r\nnode_modules/\r\n!a\r\n", ".aiexclude": "*.csv"})
    assert box.cli("init").code == 0 and box.cli("check", "--strict", "sandboxrun.yaml").code == 0
    assert [line for line in box.read("sandboxrun.yaml").splitlines() if line.startswith('#   - "')] == [
        '#   - "private/"',
        '#   - "*.csv"',
    ]


@pytest.mark.parametrize("is_ignored", [False, True])
def test_a_credential_never_moves_to_where_it_would_get_no_placeholder(each, is_ignored):
    text = SETTINGS["config/database.yml"].format(KEY)
    commit(each, {"config/routes.rb": "routes\n"})
    each.write({"config/database.yml": text, ".git/info/exclude": "database.yml\n" * is_ignored})
    assert "did not move to other" in each.lands("mv config other", None).err
    assert each.sh("ls other") == "routes.rb\n" and each.read("config/database.yml") == text


def test_untracked_settings_that_are_too_large_to_search_show_nothing(box):
    box.write({".npmrc": SETTINGS[".npmrc"].format(KEY) + "#\n" * 600_000})
    assert box.lands("cat .npmrc", None).out == ""


@pytest.mark.parametrize("pause", ["0", "0.3"])
def test_a_secret_that_the_host_makes_meanwhile_never_leaves(box, pause):
    with serve() as server:
        policy = WIDE + f"network: {{allow: ['{server.url.removeprefix('http://')}']}}\n"
        process = box.paused(
            f"curl -s -d early {server.url}/ >&2; sleep {pause}", f'curl -s -d "$go" {server.url}/', policy
        )
        box.write({"src/.env": "API_TOKEN=late-3f9a1c7e5b2d8046\n"})
        assert box.finish(process, "late-3f9a1c7e5b2d8046\n").code == 121
    assert [request.body for request in server.seen] == [b"early"]


def test_an_edit_that_would_leave_a_credential_unrecognised_is_refused(box):
    box.write({".mcp.json": f'{{"args": [\n"--token",\n"{KEY}"\n]}}\n'})
    findings = box.stays_out("sed -i s/--token/--title/ .mcp.json", None).report["findings"]
    assert "builtin.placeholder" in {finding["rule"] for finding in findings}
