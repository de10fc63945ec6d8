"""The checks and the quota of the shipped father policy."""

import os
import shutil

import pytest

from sandboxrun.checks.reading import documents_of
from sandboxrun.checks.values import forbidden
from sandboxrun.policy.load import Source, parse_policy
from tests.support.box import ROOT

PATHS = "tools: {file_ops: {allowed_paths: [./data, %s]}}"


def faults(text):
    policy = parse_policy((Source("father.yaml", (ROOT / "policies/father.yaml").read_bytes()),))
    return list(forbidden(documents_of("config.yaml", text.encode())[0], policy.checks[0].value.forbid))


def agent(name, file="config.yaml", text="type: robot"):
    folder = f"agents/{name}"
    return f"mkdir -p {folder}/prompts; echo '# Security' > {folder}/prompts/system.md; echo '{text}' > {folder}/{file}"


@pytest.mark.parametrize(
    "text",
    [
        "security: false",
        "security: {sanitize: false}",
        "security: {Sanitize: 'off'}",
        "security: {sanitize: {enabled: }}",
        "security: {sanitize: {enabled: {a: b}}}",
        *(f"tools: {{ssh: {{allowed_commands: [ls, '{command}']}}}}" for command in ("*", "**", "/**")),
        *(PATHS % f"'{path}'" for path in ("/", "**", "./**/*", "/**", "/*/", "~", "~/.ssh", "~root", "${HOME}/a")),
        *(PATHS % f"'{path}'" for path in ("..", "../..", "a/../../b", "a/**/../..", "../a://b")),
        PATHS % "~",
    ],
)
def test_an_unsafe_config_is_refused(text):
    assert faults(text)


@pytest.mark.parametrize(
    "text",
    [
        "name: x",
        "security:",
        "security: {sanitize: true}",
        "security: {sanitize: {enabled: true, mode: strip}}",
        "tools: {ssh: {allowed_commands: ['ls *']}, file_ops: {allowed_paths: }}",
        PATHS % "'data/**', /srv/bot/*, a/../b, ..data, a~",
    ],
)
def test_a_safe_config_is_not(text):
    assert not faults(text)


@pytest.mark.parametrize("file", ["config.yml", "Config.YAML", "CONFIG.yml", "config.json"])
def test_the_config_is_checked_under_any_name(box, file):
    result = box.stays_out(agent("x", file, '{"security": {"sanitize": false}}'), "father")
    assert result.blamed == {f"agents/x/{file}": "checks"}


def test_the_quota_counts_any_name_and_a_built_launcher_stays_behind(box):
    script = "; ".join([agent("a"), agent("b", "config.yml"), agent("c", "CONFIG.YML"), "echo x > launcher"])
    box.lands(script, "father")
    assert [made["id"] for made in box.audit()[-1]["creations"]] == ["a", "b", "c"] and not box.has("launcher")
    assert "3 of 3" in box.stays_out(agent("d", "Config.yml"), "father").err


@pytest.mark.skipif(not shutil.which("go"), reason="Go is not installed")
def test_special_agents_must_compile(box):
    box.env["PATH"] += f":{os.path.dirname(shutil.which('go'))}"
    box.sh("rm main.go; echo 'module m' > go.mod")
    write = "mkdir -p agents/_specials/a; echo 'package a; var A int = {}' > agents/_specials/a/a.go"
    assert "undefined: nothing" in box.stays_out(write.format("nothing"), "father").err
    box.lands(write.format("1"), "father")
