"""Signing a gateway's requests for a cloud. Each cloud's library is an extra, and is imported only when it is used."""

import os
import threading
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any

import h11

from sandboxrun.errors import UsageError
from sandboxrun.network.destinations import Refusal
from sandboxrun.network.plan import Headers, NetworkPlan, Signer

_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_AWS_SETTINGS = {
    "profile": "AWS_PROFILE",
    "config_file": "AWS_CONFIG_FILE",
    "credentials_file": "AWS_SHARED_CREDENTIALS_FILE",
}


class FixedHeaders(Signer):
    def __init__(self, headers: Mapping[str, str], secrets: Iterable[str]) -> None:
        self._headers = {os.fsencode(name.lower()): os.fsencode(value) for name, value in headers.items()}
        self._secrets = tuple(secrets)

    def sign(self, plan: NetworkPlan, request: h11.Request, body: bytes, refused: h11.Request | None) -> Headers:
        return self._headers

    def hidden(self) -> Iterable[str]:
        return self._secrets


class BedrockSigner(Signer):
    """Signature Version 4, with whichever credentials botocore finds."""

    def __init__(self, environ: Mapping[str, str], region: str) -> None:
        session = _library("botocore.session", "bedrock").Session()
        # botocore reads the process's own variables, which lack those of --env-file and of the agent's settings.
        for setting, variable in _AWS_SETTINGS.items():
            if environ.get(variable):
                session.set_config_variable(setting, environ[variable])
        if (key := environ.get("AWS_ACCESS_KEY_ID")) and (secret := environ.get("AWS_SECRET_ACCESS_KEY")):
            session.set_credentials(key, secret, environ.get("AWS_SESSION_TOKEN") or None)
        self._seen = frozenset[str]()
        hint = "sign in to AWS, or set AWS_BEARER_TOKEN_BEDROCK"
        try:
            self.region: str = region or session.get_config_variable("region") or ""
            self._credentials = session.get_credentials()
        except Exception as error:  # its text could quote a key
            raise UsageError(f"the AWS credentials for Bedrock cannot be read ({type(error).__name__})", hint) from None
        if not self._credentials:
            raise UsageError("Bedrock is chosen, but there are no AWS credentials", hint)

    def sign(self, plan: NetworkPlan, request: h11.Request, body: bytes, refused: h11.Request | None) -> Headers:
        try:
            keys = self._credentials.get_frozen_credentials()
        except Exception as error:
            raise _not_renewed("AWS", error) from None
        self._seen |= set(filter(None, (keys.access_key, keys.secret_key, keys.token)))
        host = dict(request.headers)[b"host"].decode()
        url = f"https://{host}{_origin_form(request.target.decode())}"
        signed = import_module("botocore.awsrequest").AWSRequest(request.method.decode(), url, {"Host": host}, body)
        import_module("botocore.auth").SigV4Auth(keys, "bedrock", self.region).add_auth(signed)
        unsigned = {name: b"" for name, _ in request.headers if name.startswith((b"x-amz-", b"x-api-key"))}
        added = {name.lower().encode(): value.encode() for name, value in signed.headers.items() if name != "Host"}
        return unsigned | added

    def hidden(self) -> Iterable[str]:
        return self._seen


class VertexSigner(Signer):
    """A bearer token from Google's application default credentials."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        auth = _library("google.auth", "vertex")
        self._transport = _library("google.auth.transport.requests", "vertex").Request()
        self._lock, self._seen = threading.Lock(), frozenset[str]()
        try:
            if file := environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
                self._credentials, project = auth.load_credentials_from_file(file, _GOOGLE_SCOPES)
            else:
                self._credentials, project = auth.default(_GOOGLE_SCOPES)
        except Exception as error:  # its text could quote a key
            problem = f"Vertex is chosen, but Google's credentials cannot be read ({type(error).__name__})"
            hint = "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"
            raise UsageError(problem, hint) from None
        self.project: str = project or ""

    def sign(self, plan: NetworkPlan, request: h11.Request, body: bytes, refused: h11.Request | None) -> Headers:
        headers: dict[str, str] = {}
        with self._lock:
            sent = dict(refused.headers).get(b"authorization") if refused else None
            try:
                if not self._credentials.valid or sent == f"Bearer {self._credentials.token}".encode():
                    self._credentials.refresh(self._transport)
            except Exception as error:
                raise _not_renewed("Google", error) from None
            self._seen |= {self._credentials.token}
            self._credentials.apply(headers)
        return {b"x-api-key": b""} | {name.lower().encode(): value.encode() for name, value in headers.items()}

    def hidden(self) -> Iterable[str]:
        return self._seen


def _origin_form(target: str) -> str:
    """Return the path and the query. A request that goes to a parent proxy as plain HTTP has the whole URL."""
    return target if target.startswith("/") else "/" + target.split("/", 3)[3]


def _library(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        problem = f"{extra.title()} is chosen, and signing for it needs the extra `{extra}`"
        raise UsageError(problem, f"install sandboxrun[{extra}]") from None


def _not_renewed(cloud: str, error: Exception) -> Refusal:
    message = f"the {cloud} credentials cannot be renewed ({type(error).__name__}); sign in to {cloud} again"
    return Refusal(403, message, rule="builtin.network.login")
