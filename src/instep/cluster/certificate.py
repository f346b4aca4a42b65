"""Derive a job's TLS certificate from its key.

python certificate.py < KEY_AND_PASSWORD_AS_JSON

It runs in a process of its own, since the library would otherwise hold 14 MiB of each worker's memory for good.
"""

import datetime
import json
import sys

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF


def credentials(key: str, password: str) -> list[str]:
    """A certificate that is the same wherever the key is, and its private key under `password`."""
    private = Ed25519PrivateKey.from_private_bytes(HKDF(hashes.SHA256(), 32, None, b"instep tls").derive(key.encode()))
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "instep")])
    always = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 1, 1)  # whatever a host's clock says
    certificate = x509.CertificateBuilder(name, name, private.public_key(), 1, *always).sign(private, None)
    pem, locked = serialization.Encoding.PEM, serialization.BestAvailableEncryption(password.encode())
    parts = certificate.public_bytes(pem), private.private_bytes(pem, serialization.PrivateFormat.PKCS8, locked)
    return [part.decode() for part in parts]


if __name__ == "__main__":
    json.dump(credentials(*json.load(sys.stdin)), sys.stdout)
