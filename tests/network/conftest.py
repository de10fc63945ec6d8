import ssl
import subprocess
from contextlib import ExitStack, closing

import pytest

from tests.network.rig import Rig, Server


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(closing(Server(*args, **options)))


@pytest.fixture
def start():
    rigs = []

    def start(*args, **options):
        rigs.append(Rig(*args, **options))
        return rigs[-1]

    yield start
    for rig in rigs:
        rig.close()
    assert not any("internal" in rig.told() for rig in rigs)


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """The file of a self-signed certificate for api.test, and a server's context that presents it."""
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=api.test"
        " -addext subjectAltName=DNS:api.test -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    return str(folder / "cert.pem"), context
