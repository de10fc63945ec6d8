"""A small project in each language is installed on the host. With no policy, it builds and tests as it did there."""

import base64
import functools
import hashlib
import http.server
import io
import json
import tarfile
import threading
import zipfile
from pathlib import Path

import pytest

from tests.support.box import snapshot

pytestmark = pytest.mark.slow


@pytest.fixture
def registry(tmp_path):
    """A folder and the loopback URL that serves it. No run can reach it, so a run needs what the host installed."""
    folder = tmp_path / "registry"
    folder.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def project(each, tool):
    """An empty repository in the home, where people keep theirs, with the toolchains first on PATH."""
    each.repo = each.home / "src/app"
    each.repo.mkdir(parents=True)
    each.sh("git init -qb main")
    each.env["PATH"] = f"{Path(tool('mvn')).resolve()}:/usr/bin:/bin"
    return each


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


def tarred(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return data.getvalue()


def works_as_outside(box, command, source, on_host=""):
    """The command prints `answer 42`, which is 40 from the dependency and `+ 2` from the source."""
    assert "answer 42" in box.sh(f"{on_host}\n{command}")
    box.sh("git add -A; git commit -qm start")
    before = snapshot(box.repo)
    plain = box.lands(command, None)
    assert "answer 42" in plain.out
    assert snapshot(box.repo) == before
    edited = box.lands(f"sed -i 's/+ 2/+ 3/' {source}; {command}", None)
    assert "answer 43" in edited.out
    assert [path for path, entry in snapshot(box.repo).items() if before.get(path) != entry] == [source]
    assert "denied" not in plain.err + edited.err
    assert "answer 43" in box.sh(f"{on_host}\n{command}")


def wheel(name, files):
    info = f"{name}-1.0.dist-info"
    return files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }


def test_python_with_uv(project, registry):
    folder, url = registry
    backend = f"""import os, zipfile
def build_editable(folder, config_settings=None, metadata_directory=None):
    with zipfile.ZipFile(folder + "/app-1.0-py3-none-any.whl", "w") as archive:
        for name, text in ({wheel("app", {})} | {{"app.pth": os.path.abspath("src")}}).items():
            archive.writestr(name, text)
    return "app-1.0-py3-none-any.whl"
"""
    for name, code in {"dep": "BASE = 40\n", "backend": backend}.items():
        project.write({f"{name}/{name}-1.0-py3-none-any.whl": zipped(wheel(name, {f"{name}.py": code}))}, folder)
    settings = f"""[project]
name = "app"
version = "1.0"
requires-python = ">=3.11"
dependencies = ["dep"]
[build-system]
requires = ["backend"]
build-backend = "backend"
[[tool.uv.index]]
url = "{url}"
default = true
"""
    project.write({
        ".gitignore": ".venv/\n__pycache__/\n",
        "pyproject.toml": settings,
        "src/app/__init__.py": "import dep\nANSWER = dep.BASE + 2\n",
        "test.py": "import app\nprint('answer', app.ANSWER)\n",
    })  # fmt: skip
    project.sh("uv sync --python /usr/bin/python3")
    works_as_outside(project, "uv run python -B test.py", "src/app/__init__.py")


def write_node_project(box, registry):
    folder, url = registry
    manifest = {"name": "dep", "version": "1.0.0"}
    archive = tarred({"package/package.json": json.dumps(manifest), "package/index.js": "exports.base = 40\n"})
    digest = base64.b64encode(hashlib.sha512(archive).digest()).decode()
    version = manifest | {"dist": {"tarball": f"{url}/dep.tgz", "integrity": f"sha512-{digest}"}}
    listing = {"name": "dep", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    box.write({"dep": json.dumps(listing), "dep.tgz": archive}, folder)
    scripts = {"build": "mkdir -p dist && cp app.js dist/", "test": "node test.js"}
    box.write({
        ".gitignore": "node_modules/\ndist/\n.yarn/\n.pnp.*\n",
        "package.json": json.dumps({"name": "app", "scripts": scripts, "dependencies": {"dep": "1.0.0"}}),
        "app.js": "exports.answer = require('dep').base + 2\n",
        "test.js": "console.log('answer ' + require('./dist/app.js').answer)\n",
    })  # fmt: skip


def test_node_with_pnpm(project, registry, tool):
    project.env["PATH"] += f":{tool('pnpm')}"
    write_node_project(project, registry)
    project.write({".npmrc": f"registry={registry[1]}\nupdate-notifier=false\nfetch-retries=0\n"})
    project.sh("pnpm install")
    works_as_outside(project, "pnpm install --frozen-lockfile; pnpm build; pnpm test", "app.js")
    allowed = ["--allow-host", registry[1].removeprefix("http://")]  # the record of verified lock files is read-only
    project.lands("pnpm remove dep; pnpm add -D dep; pnpm install --frozen-lockfile", None, flags=allowed)
    assert "devDependencies" in project.read("pnpm-lock.yaml")


def test_node_with_yarn(project, registry):
    write_node_project(project, registry)
    settings = f"npmRegistryServer: {registry[1]}\nunsafeHttpWhitelist: [127.0.0.1]\nhttpRetry: 0\n"
    project.write({".yarnrc.yml": settings + "enableTelemetry: false\n"})
    # Yarn reads this file in every folder above the project, and stops at one that it may not read.
    project.write({".yarnrc.yml": "enableTelemetry: false\n"}, project.home)
    project.sh("yarn install")
    works_as_outside(project, "yarn install --immutable; yarn build; yarn test", "app.js")


def test_go(project, registry):
    folder, url = registry
    module = {"go.mod": "module example.test/dep\n", "dep.go": "package dep\nconst Base = 40\n"}
    archive = zipped({f"example.test/dep@v1.0.0/{name}": text for name, text in module.items()})
    release = {"v1.0.0.mod": module["go.mod"], "v1.0.0.info": '{"Version": "v1.0.0"}', "v1.0.0.zip": archive}
    project.write(release, folder / "example.test/dep/@v")
    project.write({
        ".gitignore": "/dist/\n",
        "go.mod": "module example.test/app\ngo 1.26\nrequire example.test/dep v1.0.0\n",
        # The standard library has a sample key below crypto, which is hidden.
        "main.go": 'package main\nimport (_ "crypto/md5"; "example.test/dep")\nconst answer = dep.Base + 2\n'
        "func main() {}\n",
        "main_test.go": 'package main\nimport "testing"\nfunc TestAnswer(t *testing.T) { t.Log("answer", answer) }\n',
    })  # fmt: skip
    on_host = f"export GOPROXY={url} GOSUMDB=off GOFLAGS=-modcacherw"
    project.sh(f"{on_host}; go mod tidy; go mod download")
    works_as_outside(project, "go build -o dist/app; go test -v -vet=off", "main.go", on_host)


def test_rust(project, registry):
    folder, url = registry
    package = '[package]\nname = "{}"\nversion = "1.0.0"\nedition = "2021"\n'
    crate = tarred({"dep-1.0.0/Cargo.toml": package.format("dep"), "dep-1.0.0/src/lib.rs": "pub const BASE: u8 = 40;"})
    entry = {"name": "dep", "vers": "1.0.0", "deps": [], "features": {}, "cksum": hashlib.sha256(crate).hexdigest()}
    index = {"config.json": json.dumps({"dl": url + "/{crate}.crate"}), "3/d/dep": json.dumps(entry)}
    project.write(index | {"dep.crate": crate}, folder)
    project.write({
        ".gitignore": "/target\n",
        ".cargo/config.toml": f'[registries.local]\nindex = "sparse+{url}/"\n[net]\nretry = 0\n',
        "Cargo.toml": package.format("app") + '[dependencies]\ndep = { version = "1", registry = "local" }\n',
        "src/lib.rs": '#[test]\nfn answer() { println!("answer {}", dep::BASE + 2); }\n',
    })  # fmt: skip
    works_as_outside(project, "cargo build; cargo test --lib -- --nocapture", "src/lib.rs")


# Maven's own plugins are only on Maven Central, so this one compiles and runs the project in their place.
PLUGIN = """public class Run extends org.apache.maven.plugin.AbstractMojo {
    public void execute() {
        try {
            var jar = Run.class.getProtectionDomain().getCodeSource().getLocation().getPath();
            var compiler = javax.tools.ToolProvider.getSystemJavaCompiler();
            if (compiler.run(null, null, null, "-cp", jar, "-d", "target", "App.java") != 0) throw new Error();
            var program = System.getProperty("java.home") + "/bin/java";
            new ProcessBuilder(program, "-cp", jar + ":target", "App").inheritIO().start().waitFor();
            java.io.File.createTempFile("tests", null).delete();
        } catch (Exception error) { throw new Error(error); }
    }
}
"""


def test_java_with_maven(project):
    names = "<groupId>test.example</groupId><artifactId>{}</artifactId><version>1</version>"
    pom, plugin = "<project><modelVersion>4.0.0</modelVersion>{}</project>", names.format("run")
    goal = "<goal>run</goal><implementation>Run</implementation><language>java</language>"
    goal += "<instantiationStrategy>per-lookup</instantiationStrategy>"
    descriptor = f"<plugin>{plugin}<goalPrefix>run</goalPrefix><mojos><mojo>{goal}</mojo></mojos></plugin>"
    installed = project.home / ".m2/repository/test/example/run/1"
    sources = {"Run.java": PLUGIN, "Dep.java": "public class Dep { public static int base = 40; }"}
    project.write(sources | {"META-INF/maven/plugin.xml": descriptor, "run-1.pom": pom.format(plugin)}, installed)
    libraries = '"$(dirname "$(readlink -f "$(command -v mvn)")")/../lib/*"'
    project.sh(f"javac -proc:none -cp {libraries} *.java; jar cf run-1.jar *.class META-INF", cwd=installed)
    step = "<executions><execution><phase>test</phase><goals><goal>run</goal></goals></execution></executions>"
    build = f"<packaging>pom</packaging><build><plugins><plugin>{plugin}{step}</plugin></plugins></build>"
    project.write({
        ".gitignore": "target/\n",
        "pom.xml": pom.format(names.format("app") + build),
        "App.java": 'class App { public static void main(String[] arguments) {\n'
        'System.out.println("answer " + (Dep.base + 2)); } }',
    })  # fmt: skip
    # Java takes the home from the password file, which does not name the scratch one.
    works_as_outside(project, "mvn -B -o test", "App.java", on_host='export MAVEN_OPTS="-Duser.home=$HOME"')


def test_ruby_with_bundler(project, registry):
    folder, _ = registry
    gem = 'Gem::Specification.new("dep", "1.0") { |s| s.summary = "a"; s.authors = ["a"]; s.files = ["lib/dep.rb"] }'
    project.write({"dep.gemspec": gem, "lib/dep.rb": "BASE = 40\n"}, folder)
    project.sh("gem build -q dep.gemspec; gem install --local --user-install --no-document dep-1.0.gem", cwd=folder)
    project.write({
        "Gemfile": 'gem "dep"\ngem "rake"\n',
        "Rakefile": 'task(:test) { require "./app"; puts "answer #{ANSWER}" }\n',
        "app.rb": 'require "dep"\nANSWER = BASE + 2\n',
    })  # fmt: skip
    project.sh("bundle install --local")
    works_as_outside(project, "bundle exec rake test", "app.rb")
