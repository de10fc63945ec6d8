"""What network clients need inside, beyond the proxy's address."""

import os
import re
from collections.abc import Mapping

from sandboxrun.fs.mounts import Text
from sandboxrun.fs.programs import head
from sandboxrun.sandbox.toolchains.view import names_in

_NODE_PRELOAD = "/run/sandboxrun/proxy.cjs"
_BUNDLE = "/run/sandboxrun/certificates.pem"
_BUNDLE_VARIABLES = (
    "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS",
    "PIP_CERT", "GIT_SSL_CAINFO", "CARGO_HTTP_CAINFO", "npm_config_cafile",
)  # fmt: skip
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")
_MAX_BYTES = 1 << 23
_SSH_HINT = (
    "sandboxrun: ssh remotes cannot be reached from the sandbox, which has no keys. Use the https:// URL and allow"
    " its host (--allow-host, or network.allow), or fetch and push outside"
)


def client_settings(environ: Mapping[str, str], inside: Mapping[str, str]) -> tuple[list[Text], dict[str, str]]:
    """Files, and the variables `inside` with ours added."""
    files = [Text(head(f"{os.path.dirname(__file__)}/node_proxy.cjs", _MAX_BYTES), _NODE_PRELOAD)]
    variables = {"NODE_USE_ENV_PROXY": "1", "GIT_SSH_COMMAND": f"echo '{_SSH_HINT}' >&2; false"}
    variables["GIT_SSH_VARIANT"] = "ssh"  # or git gives up on a port before it runs the command
    if bundle := _trusted_certificates(environ):
        files.append(Text(bundle, _BUNDLE))
        variables |= dict.fromkeys(_BUNDLE_VARIABLES, _BUNDLE)
    # A host path that the policy merely passes on would lead nowhere.
    chosen = {name: value for name, value in inside.items() if name not in variables or value != environ.get(name)}
    options = f"--require {_NODE_PRELOAD} {inside.get('NODE_OPTIONS', '')}".strip()
    return files, variables | chosen | {"NODE_OPTIONS": options}


def _trusted_certificates(environ: Mapping[str, str]) -> bytes:
    """The user's own and the system's, for every tool alike. Certificates only: such a file may hold a key too."""
    paths = {environ[name] for name in _BUNDLE_VARIABLES if environ.get(name)}
    for folder in filter(None, environ.get("SSL_CERT_DIR", "").split(":")):
        paths.update(f"{folder}/{name}" for name in names_in(folder))
    if not paths:
        return b""
    paths.update([path for path in _SYSTEM_BUNDLES if os.path.exists(path)][:1])
    text = b"\n".join(head(path, _MAX_BYTES) for path in sorted(paths))
    blocks = re.findall(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----", text)
    return b"".join(block + b"\n" for block in dict.fromkeys(blocks))
