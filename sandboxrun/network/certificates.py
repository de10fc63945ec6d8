"""Making certificates. This is slow to load, so import it lazily."""

import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import pkcs12
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from sandboxrun.fs import durable
from sandboxrun.network.plan import CERTIFICATE, KEY, LOOPBACK
from sandboxrun.policy.hosts import is_address

_PEM = serialization.Encoding.PEM
_USES = (
    "digital_signature", "content_commitment", "key_encipherment", "data_encipherment", "key_agreement",
    "key_cert_sign", "crl_sign", "encipher_only", "decipher_only",
)  # fmt: skip


def make_authority(folder: str, end: int) -> None:
    key, name = ec.generate_private_key(ec.SECP256R1()), _name(f"sandboxrun {os.urandom(4).hex()}")
    builder = _builder(name, name, key, datetime.fromtimestamp(end, UTC), "key_cert_sign", "crl_sign")
    certificate = builder.add_extension(x509.BasicConstraints(True, 0), True).sign(key, hashes.SHA256())
    durable.replace(f"{folder}/{KEY}", _pem_of(key))
    durable.replace(f"{folder}/{CERTIFICATE}", certificate.public_bytes(_PEM))


def make_certificate(authority: str, host: str) -> bytes:
    """Return a new key and its certificate for a host, which lasts as long as the authority does."""
    with open(f"{authority}/{KEY}", "rb") as key_file, open(f"{authority}/{CERTIFICATE}", "rb") as certificate_file:
        signer = serialization.load_pem_private_key(key_file.read(), None)
        issuer = x509.load_pem_x509_certificate(certificate_file.read())
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    key, names = ec.generate_private_key(ec.SECP256R1()), LOOPBACK if host in LOOPBACK else (host,)
    alternatives = [x509.IPAddress(ip_address(name)) if is_address(name) else x509.DNSName(name) for name in names]
    certificate = (
        _builder(_name(host[:64]), issuer.subject, key, issuer.not_valid_after_utc, "digital_signature")
        .add_extension(x509.BasicConstraints(False, None), True)
        .add_extension(x509.SubjectAlternativeName(alternatives), False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False)
        .sign(signer, hashes.SHA256())
    )
    return _pem_of(key) + certificate.public_bytes(_PEM)


def make_java_store(blocks: Iterable[bytes]) -> bytes:
    """Return a PKCS #12 trust store, which needs no password, with each PEM certificate that can be read."""
    entries = []
    with warnings.catch_warnings(action="ignore"):  # some old authorities have a serial number of zero
        for number, block in enumerate(blocks):
            with suppress(ValueError, x509.InvalidVersion):
                entries.append(pkcs12.PKCS12Certificate(x509.load_pem_x509_certificate(block), b"%d" % number))
        return pkcs12.serialize_java_truststore(entries, serialization.NoEncryption())


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, end: datetime, *uses: str
) -> x509.CertificateBuilder:
    start = datetime.now(UTC) - timedelta(days=2)
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(end)
        .add_extension(x509.KeyUsage(**{use: use in uses for use in _USES}), True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _pem_of(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
