"""What package registries serve for one small package, `tiny` 1.0.0. Each function maps paths to their content."""

import hashlib
import io
import json
import tarfile
import zipfile
from base64 import b64encode


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return data.getvalue()


def pypi():
    name = "tiny-1.0.0-py3-none-any.whl"
    files = {
        "tiny.py": "print('pong')\n",
        "tiny-1.0.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0.0\n",
        "tiny-1.0.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "tiny-1.0.0.dist-info/RECORD": "",
    }
    return {"/simple/tiny/": f'<!DOCTYPE html><a href="/{name}">{name}</a>'.encode(), f"/{name}": zipped(files)}


def npm(url):
    """The package has a scope, which clients ask for with an encoded slash."""
    manifest, path = {"name": "@our/tiny", "version": "1.0.0"}, "/@our/tiny/-/tiny-1.0.0.tgz"
    archive = tarred({"package/package.json": json.dumps(manifest), "package/index.js": "console.log('pong')"})
    dist = {"tarball": url + path, "integrity": "sha512-" + b64encode(hashlib.sha512(archive).digest()).decode()}
    index = {"name": "@our/tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": manifest | {"dist": dist}}}
    index["time"] = {"1.0.0": "2020-01-01T00:00:00Z"}
    return {"/@our/tiny": json.dumps(index).encode(), path: archive}


def go():
    module, start = "module example.test/tiny\n", "/example.test/tiny/@v/v1.0.0"
    archive = zipped({"example.test/tiny@v1.0.0/go.mod": module, "example.test/tiny@v1.0.0/word": "pong\n"})
    return {f"{start}.info": b'{"Version": "v1.0.0"}', f"{start}.mod": module.encode(), f"{start}.zip": archive}


def crates(url):
    manifest = '[package]\nname = "tiny"\nversion = "1.0.0"\n'
    archive = tarred({"tiny-1.0.0/Cargo.toml": manifest, "tiny-1.0.0/src/lib.rs": "", "tiny-1.0.0/word": "pong\n"})
    entry = {"name": "tiny", "vers": "1.0.0", "deps": [], "features": {}, "cksum": hashlib.sha256(archive).hexdigest()}
    return {
        "/config.json": json.dumps({"dl": f"{url}/crates"}).encode(),
        "/ti/ny/tiny": json.dumps(entry).encode(),
        "/crates/tiny/1.0.0/download": archive,
    }
