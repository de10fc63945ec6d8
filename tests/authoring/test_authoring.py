import json
import os
import shutil
import subprocess
import tomllib

import jsonschema
import pytest
import yaml

from sandboxrun.authoring.json_schema import policy_schema
from tests.support.box import ROOT

SHIPPED = sorted((ROOT / "policies").glob("*.yaml"))


def learn(box, script, *arguments):
    path = box.root / "learned.yaml"
    result = box.cli("learn", "-o", str(path), "--", "sh", "-ec", script, *arguments)
    assert result.code == 0, result.err
    return result, str(path), yaml.safe_load(path.read_text())


def test_version_and_help(box):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert box.cli("--version").out == f"sandboxrun {version}\n"
    assert all(word in box.cli("--help").out for word in ("--allow-host HOST", "learn", "sandboxrun -- "))


def test_the_schema_is_current_and_fits_the_shipped_policies():
    schema = policy_schema()
    assert json.loads((ROOT / "docs/policy.schema.json").read_text()) == schema, "write `sandboxrun schema` to it"
    for path in SHIPPED:
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"version": 1, "write": {"alow": []}}, schema)


def test_init_fits_the_repository_and_overwrites_nothing(box):
    box.write({"go.mod": "", "dist/out": "", "*/x": "", "a: #b": ""})
    assert box.cli("init").code == 0
    text = box.read("sandboxrun.yaml")
    allowed = ["README.md", "a: #b", "bots/", "go.mod", "main.go", "src/", "vault/"]
    assert yaml.safe_load(text)["write"]["allow"] == allowed and "@go" in text
    assert box.cli("init").code == 125
    box.lands("echo x > src/new.py", "sandboxrun.yaml")
    assert box.cli("init", "--default").code == 0
    checked = box.cli("check", "--json").json
    assert checked["policies"][0].startswith(str(box.home)) and not checked["warnings"]


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_shipped_policies_draw_no_warning(box, path):
    assert box.cli("check", "--json", str(path)).json["warnings"] == []


def test_check_warns_of_dead_rules(box):
    policy = box.policy(
        "write: {allow: [src/, gen/a, .env], deny: [gen/]}\nenv: {pass: ['*_TOKEN']}\n"
        "checks: [{files: lib/*.py, require_text: x}]\n"
        "profiles: {p: {write: {allow: [src/a, docs/]}, mounts: [/opt], network: {allow: [a.test]}, home: keep}}\n"
    )
    named = {warning["message"].split("'")[1] for warning in box.cli("check", "--json", policy).json["warnings"]}
    assert named == {"gen/a", ".env", "*_TOKEN", "lib/*.py", "docs/", "/opt", "a.test", "keep"}
    broken = box.cli("check", box.policy("checks: [{files: a, schema: {type: objekt}}]\n"))
    assert broken.code == 125 and "policy.yaml:2" in broken.err


def test_explain(box):
    policy = box.policy(
        "write: {allow: [src/, .github/]}\nnetwork: {allow: ['@pypi']}\nenv: {pass: ['MY_*']}\nhide: [/vault/]\n"
    )
    expected = {
        "src/new/a.py": ("allowed", "policy.yaml:2"),
        "README.md": ("refused", "policy.yaml:2"),
        "README.md/x": ("refused", "policy.yaml:2"),
        "vault/roles.yaml": ("hidden", "policy.yaml:5"),
        ".env": ("hidden", None),
        ".github/workflows/a.yml": ("held", None),
        "src/a.log": ("discarded", None),
        "../elsewhere": ("outside", None),
        "pypi.org": ("allowed", "policy.yaml:3"),
        "https://pypi.org:8443/x": ("refused", "policy.yaml:3"),
        "MY_NAME": ("passed", "policy.yaml:4"),
        "MY_TOKEN": ("withheld", "policy.yaml:4"),
        "PATH": ("passed", None),
    }
    found = box.cli("explain", "--json", "--policy", policy, *expected).json
    assert {one["subject"]: (one["answer"], one["source"]) for one in found} == expected
    prompt = box.cli("explain", "--for-prompt", "--policy", "father").out
    assert "`agents/`" in prompt and "security.sanitize.enabled" in prompt


def test_a_learned_policy_lands_that_work_and_no_more(box):
    script = (
        "sed -i s/1/2/ src/app.py; mkdir -p a/b .github/workflows; touch a/b/c .github/workflows/x.yml '!k: #v';"
        "rm -r bots/old; echo x > a.log"
    )
    _, path, policy = learn(box, script)
    assert policy["write"]["allow"] == [".github/workflows/x.yml", "/!k: #v", "a/b/", "bots/old/", "src/app.py"]
    assert not box.has("a")
    box.stays_out("touch src/other.py", path)
    box.lands(script, path)


def test_temporary_files_are_not_allowed_to_land(box):
    script = "rm $(mktemp -p .)"
    _, path, policy = learn(box, script)
    assert policy["write"] == {"allow": [], "hidden": "discard", "undone": "warn"}
    box.lands(script, path)


def test_names_and_arguments_stay_text(box):
    script = """mkdir '**'; touch '*' '**/x' "$(printf 'a\\nmounts: [x]')" "$(printf '\\377')"; printf %s "$*" | od -An -tx1"""  # noqa: E501
    result, path, policy = learn(box, script, "sh", "--", "-o", os.fsdecode(b"\xff"))
    assert bytes.fromhex(result.out) == b"-- -o \xff"
    assert policy == {
        "version": 1,
        "write": {"allow": [], "hidden": "discard"},
        "git": "follow",
        "land": "auto",
        "home": "keep",
    }
    assert box.cli("learn", "-o", path, "--", "true").code == 125


def test_a_denied_host_is_a_comment(box):
    script = """bash -c 'exec 3<>/dev/tcp/127.0.0.1/${HTTP_PROXY##*:}
    printf "CONNECT denied.test:443 HTTP/1.1\\r\\nHost: denied.test:443\\r\\n\\r\\n" >&3; read line <&3'"""
    _, _, policy = learn(box, script)
    assert "network" not in policy and "denied.test" in (box.root / "learned.yaml").read_text()


ASK = {
    "bash": 'source $0; COMP_WORDS=(sandboxrun {}); COMP_CWORD=$((${{#COMP_WORDS[@]}}-1)); _sandboxrun; echo "${{COMPREPLY[@]}}"',  # noqa: E501
    "zsh": "compdef() {{ }}; compadd() {{ print -l -- ${{(M)all:#$PREFIX*}} }}; source $0;"
    "words=(sandboxrun {}); CURRENT=$#words; PREFIX=$words[-1]; _sandboxrun",
    "fish": "source $argv[1]; complete -C 'sandboxrun {}'",
}


@pytest.mark.parametrize("shell", ASK)
def test_completion(box, shell):
    program = shutil.which(shell) or pytest.skip(f"{shell} is not installed")
    (script := box.root / "script").write_text(box.cli("completion", shell).out)
    cases = {
        "expl": "explain",
        "--review --pol": "--policy",
        "explain --for": "--for-prompt",
        "--workspace ov": "overlay",
    }
    for typed, word in cases.items():
        argv = [program, "-c", ASK[shell].format(typed), script]
        assert subprocess.check_output(argv, env=box.env, cwd=box.repo, text=True).split() == [word]


@pytest.mark.parametrize("host", ["localhost:8123", "127.0.0.1:8123", "[::1]:8123", "https://api.test/v1"])
def test_explain_allows_what_the_proxy_allows(box, host):
    policy = box.policy(
        "network: {forward: [8123]}\ncredentials: [{env: K, url_env: U, upstream: 'https://api.test'}]\n"
    )
    assert box.cli("explain", "--policy", policy, "--host", host, "--json").json[0]["answer"] == "allowed"


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ("network: {guard: {ban_after: 3}}", "network: {guard: {ban_after: 9}}"),
        ("recovery: {reprompt: 1}", "recovery: {reprompt: 2}"),
        ("hide: []", "write: {max_deletes: 99}"),
        ("hide: []", "network: {guard: {secrets: passive}}"),
    ],
)
def test_check_warns_of_any_later_value_that_is_looser(box, first, later):
    box.policy(f"{first}\n", "base.yaml")
    (warning,) = box.cli("check", box.policy(f"extends: base.yaml\n{later}\n"), "--json").json["warnings"]
    assert "a later layer can only narrow" in warning["message"] and warning["source"] == "policy.yaml:3"


@pytest.mark.parametrize("value", ["2024-13-45", "!!foo x", "!!int x", "!!bool x", "!!timestamp x"])
def test_a_value_that_yaml_cannot_build_names_its_line(box, value):
    result = box.cli("check", box.policy(f"checks:\n- file: a\n  forbid: {{k: {value}}}\n"))
    assert result.code == 125 and "policy.yaml:4" in result.err and "quotes" in result.err


def test_a_new_default_policy_lands_commits_as_the_shipped_one_does(box):
    assert box.cli("init", "--default").code == 0
    box.lands("git commit -qm inside --allow-empty", None)
    assert box.sh("git log -1 --format=%s") == "inside\n"
