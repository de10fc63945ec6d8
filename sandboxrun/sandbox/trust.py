"""The certificate authorities that programs in the sandbox trust: the system's, the user's and sandboxrun's own."""

import os
import re
import zlib
from collections.abc import Iterable, Mapping

from msgspec import Struct

from sandboxrun.fs import durable
from sandboxrun.fs.host import head, names_in
from sandboxrun.linux.mounts import RUNTIME_FOLDER, Text
from sandboxrun.network.plan import CERTIFICATE
lazy from sandboxrun.network.certificates import make_java_store

_BUNDLE = f"{RUNTIME_FOLDER}/certificates.pem"
_JAVA_STORE = f"{RUNTIME_FOLDER}/certificates.p12"
_EXTRAS = f"{RUNTIME_FOLDER}/extra-certificates.pem"
_VARIABLES = ("SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "AWS_CA_BUNDLE", "DENO_CERT")  # toolchains add more
_ADDING_VARIABLES = ("NODE_EXTRA_CA_CERTS",)  # these add to a program's own list, and it reads them at every start
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)  # fmt: skip
_MAX_BYTES = 1 << 23


class Trust(Struct, frozen=True):
    files: tuple[Text, ...] = ()
    variables: dict[str, str] = {}
    placeholders: dict[str, str] = {}  # for toolchain profiles


def plan_trust(environ: Mapping[str, str], variables: Iterable[str], authority: str) -> Trust:
    """Bundle the certificates, and point each of the variables to them. Return nothing if the system's would do."""
    names = (*_VARIABLES, *variables)
    paths = {environ[name] for name in names if environ.get(name)}
    for folder in filter(None, environ.get("SSL_CERT_DIR", "").split(":")):
        paths.update(f"{folder}/{name}" for name in names_in(folder))
    extras = _certificates_in(sorted(paths.difference(_SYSTEM_BUNDLES))) if paths else b""
    extras += head(f"{authority}/{CERTIFICATE}", _MAX_BYTES) if authority else b""
    if not extras:
        return Trust()
    bundle = next((head(path, _MAX_BYTES) + b"\n" for path in _SYSTEM_BUNDLES if os.path.exists(path)), b"") + extras
    files, placeholders = [Text(bundle, _BUNDLE), Text(extras, _EXTRAS)], {"certificates": _BUNDLE}
    if authority:
        files.append(Text(_java_store(bundle, authority), _JAVA_STORE))
        placeholders["java_trust_store"] = _JAVA_STORE
    return Trust(
        tuple(files), {name: _EXTRAS if name in _ADDING_VARIABLES else _BUNDLE for name in names}, placeholders
    )


def _java_store(bundle: bytes, authority: str) -> bytes:
    """Return the bundle in the JVM's format. It is kept with the authority, so that a later run need not make it."""
    path = f"{authority}/java-{len(bundle)}-{zlib.crc32(bundle):08x}.p12"
    if not (store := head(path, _MAX_BYTES)):
        durable.replace(path, store := make_java_store(_blocks_in(bundle)))
    return store


def _certificates_in(paths: Iterable[str]) -> bytes:
    """Copy only the certificates, since a file may hold a key too."""
    return b"".join(block + b"\n" for block in _blocks_in(b"\n".join(head(path, _MAX_BYTES) for path in paths)))


def _blocks_in(text: bytes) -> Iterable[bytes]:
    return dict.fromkeys(re.findall(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----", text))
