"""Real toolchains, each set up on the host and then used inside. Every repository of packages is on loopback."""

import json
import os
import shutil
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.box import SECRET, WIDE

pytestmark = pytest.mark.slow
HOST = "packages.example.test"
ONLINE = WIDE + f"network: {{allow: [{HOST}]}}\n"
POM = """<project><modelVersion>4.0.0</modelVersion>{}<groupId>a</groupId><artifactId>{}</artifactId>
<version>1</version><packaging>pom</packaging></project>"""
BACKEND = """
import os, zipfile
def build_editable(folder, config_settings=None, metadata_directory=None):
    assert "SANDBOXRUN_RUN" not in os.environ, "built again"
    with zipfile.ZipFile(f"{folder}/app-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("app.pth", os.path.abspath("src"))
        wheel.writestr("app-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: app\\nVersion: 1\\n")
        wheel.writestr("app-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr("app-1.dist-info/RECORD", "")
    return "app-1-py3-none-any.whl"
"""


class Proxy(SimpleHTTPRequestHandler):
    """A company's proxy that answers for every host itself, from one flat folder."""

    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        self.close_connection = False

    def translate_path(self, path):
        return f"{self.directory}/{path.rpartition('/')[2]}"

    def log_message(self, *_):
        pass


@pytest.fixture
def served(each):
    """The folder that HOST serves."""
    (folder := each.root / "www").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Proxy, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever).start()
        each.env["HTTP_PROXY"] = each.env["HTTPS_PROXY"] = f"http://127.0.0.1:{server.server_port}"
        yield folder
        server.shutdown()


@pytest.fixture
def use(each, tool):
    def put_on_path(name):
        each.env["PATH"] = f"{tool(name)}:{each.env['PATH']}"

    return put_on_path


def needs(program):
    return pytest.mark.skipif(not os.path.exists(f"/usr/bin/{program}"), reason=f"{program} is not installed")


def java_options(box):
    """What a JVM on the host needs in order to use the scratch home and the proxy."""
    port = box.env["HTTP_PROXY"].rpartition(":")[2]
    return f"JAVA_TOOL_OPTIONS='-Duser.home={box.home} -Dhttp.proxyHost=127.0.0.1 -Dhttp.proxyPort={port}'"


def pack(box, target):
    box.write(
        {"package/package.json": '{"name":"pad","version":"1.0.0"}', "package/index.js": "module.exports=7"}, box.root
    )
    box.sh(f"tar czf {target} -C .. package")


@needs("java")
def test_java_uses_the_proxy_and_keeps_the_users_options(each, served):
    (served / "x").write_text("hello")
    body = f"""java.io.File.createTempFile("abc", ""); System.out.print(System.getProperty("mine"));
        System.out.write(new java.net.URL("http://{HOST}/x").openStream().readAllBytes()); System.out.flush();"""
    each.write({"A.java": f"class A {{ public static void main(String[] a) throws Exception {{ {body} }} }}"})
    assert each.lands("java A.java", ONLINE + "env: {set: {JAVA_TOOL_OPTIONS: -Dmine=1}}\n").out == "1hello"


@needs("mvn")
def test_maven_downloads_through_the_proxy_and_starts_with_its_cache(each, served):
    parent = "<parent><groupId>a</groupId><artifactId>base</artifactId><version>1</version></parent>"
    mirror = f"<mirror><id>m</id><mirrorOf>*</mirrorOf><url>http://{HOST}/</url></mirror>"
    each.write({"pom.xml": POM.format(parent, "app"), "s.xml": f"<settings><mirrors>{mirror}</mirrors></settings>"})
    (served / "base-1.pom").write_text(POM.format("", "base"))
    each.lands("mvn -B -gs s.xml validate", ONLINE)
    each.sh(f"{java_options(each)} mvn -B -gs s.xml validate")
    each.lands("mvn -B -o -gs s.xml validate", WIDE)


def test_gradle_downloads_through_the_proxy_and_starts_with_its_cache(each, served, use):
    if "landlock" in each.flags:
        pytest.skip("Gradle needs a UDP socket, which a run under Landlock cannot have")
    use("gradle")
    (served / "base-1.pom").write_text(POM.format("", "base").replace(">pom<", ">jar<"))
    zipfile.ZipFile(served / "base-1.jar", "w").close()
    build = f"""plugins {{ id 'java' }}
        repositories {{ maven {{ url = 'http://{HOST}/'; allowInsecureProtocol = true }} }}
        dependencies {{ implementation 'a:base:1' }}"""
    each.write({"build.gradle": build, "settings.gradle": "", "src/main/java/A.java": "class A {}"})
    each.write({".gitignore": ".env\nbuild/\n.gradle/\n"})
    each.lands("gradle compileJava", ONLINE)
    each.sh(f"{java_options(each)} gradle --no-daemon compileJava; rm -r build")
    each.lands("gradle --offline compileJava", WIDE)


def test_yarn_downloads_through_the_proxy_and_starts_with_its_cache(each, served, use):
    use("yarn")
    pack(each, served / "pad.tgz")
    each.write({"package.json": json.dumps({"name": "a", "dependencies": {"pad": f"http://{HOST}/pad.tgz"}})})
    each.write({".yarnrc.yml": f"enableTelemetry: false\nhttpRetry: 0\nunsafeHttpWhitelist: [{HOST}]\n"})
    each.write({"yarn.lock": "", ".gitignore": ".env\n.pnp.*\n.yarn\n"})
    each.lands("yarn install; rm -r .pnp.* .yarn", ONLINE)
    each.sh("YARN_HTTP_PROXY=$HTTP_PROXY yarn install")
    assert each.lands("""yarn node -p 'require("pad")'""", WIDE).out == "7\n"


def test_pnpm_changes_an_installed_project(each, use):
    use("pnpm")
    pack(each, "pad.tgz")
    each.write({"package.json": '{"dependencies":{"pad":"file:./pad.tgz"}}', ".gitignore": ".env\nnode_modules\n"})
    each.sh("npm_config_globalconfig=/dev/null npm_config_update_notifier=false pnpm install --offline")
    each.lands("pnpm remove pad; test ! -e node_modules/pad; test ! -e .pnpm-store", WIDE)
    assert "pad" not in each.read("package.json")


def test_mise_picks_the_same_versions_and_shows_no_token(each, use):
    use("mise")
    data = each.home / ".local/share/mise"
    each.write({f"installs/node/{v}/bin/node": f"#!/bin/sh\necho {v}\n" for v in ("20.1.0", "22.1.0")}, data)
    each.write({".config/mise/config.toml": f'[tools]\nnode="20.1.0"\n[env]\nA="{SECRET}"\n'}, each.home)
    each.write({"src/mise.toml": '[tools]\nnode="22.1.0"\n[env]\nB="1"\n'})
    each.env |= {"PATH": f"{data}/shims:{each.env['PATH']}", "MISE_OFFLINE": "1"}
    each.sh(f"chmod +x {data}/installs/*/*/bin/*; mise trust -q src/mise.toml; mise reshim")
    result = each.lands(f"node; cd src; node; mise env | grep -c {SECRET} || true", WIDE)
    assert result.out == "20.1.0\n22.1.0\n0\n" and "mise WARN" not in result.err


@pytest.mark.parametrize("linked", [False, True])
def test_go_from_conda_is_the_one_that_runs(each, tool, linked):
    each.sh(f"mkdir ~/bin; ln -s {tool('go')}/go ~/bin")
    each.env["PATH"] = f"{each.home / 'bin' if linked else tool('go')}:/usr/bin:/bin"
    script = "go version; go env GOROOT GOSUMDB GOTOOLCHAIN; go tool compile -V; go list fmt"
    assert each.lands(script, WIDE).out == each.sh(script)


def test_uv_runs_an_edited_project_without_building_it_again(each, use):
    use("uv")
    project = '[project]\nname="app"\nversion="1"\nrequires-python=">=3"\n'
    system = '[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]\n'
    each.write({"pyproject.toml": project + system, "backend.py": BACKEND})
    each.sh("uv sync -q --offline --no-config --python /usr/bin/python3")
    result = each.lands("echo 'print(2)' >> src/app.py; uv run python -c 'import app'", WIDE)
    assert result.out == "1\n2\n" and "Building" not in result.err
    assert "built again" in each.run("echo >> pyproject.toml; uv run true", WIDE).err


@needs("chromium")
def test_playwright_starts_a_headless_chromium(each, tool):
    library = os.path.realpath(f"{tool('playwright-core')}/../playwright-core")
    shutil.copytree(library, each.repo / "node_modules/playwright-core")
    flags = ["--no-zygote", "--in-process-gpu"] if "landlock" in each.flags else []
    options = {"executablePath": "/usr/bin/chromium", "args": flags}
    script = f"const options = {json.dumps(options)};"
    script += """require("playwright-core").chromium.launch(options).then(async browser => {
        const page = await browser.newPage(); await page.setContent("<p>drawn</p>"); await page.screenshot();
        console.log(await page.textContent("p")); await browser.close() })"""
    assert each.lands(["node", "-e", script], WIDE).out == "drawn\n"
