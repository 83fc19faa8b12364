"""A certificate authority for tests, and the PEM files that it issues."""

import datetime
import ipaddress
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_DAY = datetime.timedelta(days=1)
_SIGNS_CERTIFICATES = x509.KeyUsage(False, False, False, False, False, True, True, False, False)


class Identity(NamedTuple):
    """The fields are named as the SDK's arguments are: `Client(url, **identity._asdict())`."""

    cert_file: Path
    key_file: Path


class Authority:
    """Writes into `folder`. Whoever trusts it names `ca_file`."""

    def __init__(self, folder, name="ca"):
        self._folder, self._name = Path(folder), name
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.ca_file = self._certify(
            name, self._key, critical=[x509.BasicConstraints(ca=True, path_length=0), _SIGNS_CERTIFICATES]
        )

    def server(self, name="server", hosts=("localhost", "127.0.0.1")):
        names = x509.SubjectAlternativeName([_host_name(host) for host in hosts])
        return self._issue(name, [names, x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])])

    def client(self, name="client", password=None):
        return self._issue(name, [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])], password)

    def _issue(self, name, extensions, password=None):
        key = ec.generate_private_key(ec.SECP256R1())
        key_file = self._folder / f"{self._name}-{name}.key"
        encryption = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
        key_file.write_bytes(
            key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
        )
        return Identity(self._certify(f"{self._name}-{name}", key, others=extensions), key_file)

    def _certify(self, name, key, critical=(), others=()):
        now = datetime.datetime.now(datetime.UTC)
        builder = x509.CertificateBuilder(
            issuer_name=_common_name(self._name),
            subject_name=_common_name(name),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - _DAY,
            not_valid_after=now + _DAY,
        )
        # Python 3.13 refuses a chain without these.
        identifiers = [
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ]
        for extension in (*critical, *others, *identifiers):
            builder = builder.add_extension(extension, critical=extension in critical)
        path = self._folder / f"{name}.pem"
        path.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
        return path


def _common_name(name):
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _host_name(host):
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
