"""The files that a client's TLS is made from."""

import os
import ssl
from pathlib import Path
from typing import NamedTuple, NoReturn, TypeAlias

File: TypeAlias = str | os.PathLike[str] | None


class TlsFiles(NamedTuple):
    """The authorities that a client trusts, and its own certificate and key."""

    ca_file: Path | None
    cert_file: Path | None
    key_file: Path | None

    def context(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
        except ssl.SSLError:
            raise ValueError(f"ca_file {self.ca_file} holds no PEM certificate") from None
        if self.cert_file is not None:
            try:
                context.load_cert_chain(self.cert_file, self.key_file, password=self._refuse_password)
            except ssl.SSLError:
                raise ValueError(
                    f"cert_file {self.cert_file} must hold a PEM certificate, and key_file "
                    f"{self.key_file or '(or else cert_file itself)'} that certificate's private key"
                ) from None
        return context

    def _refuse_password(self) -> NoReturn:
        """Refuse an encrypted key. OpenSSL would ask for its password on the terminal, and gRPC takes none."""
        raise ValueError(f"the private key in {self.key_file or self.cert_file} is encrypted; give it unencrypted")


def tls_for(scheme: str, ca_file: File, cert_file: File, key_file: File) -> TlsFiles | None:
    """None for a scheme without TLS."""
    files = dict(zip(TlsFiles._fields, (ca_file, cert_file, key_file), strict=True))
    given = [name for name, file in files.items() if file is not None]
    if not scheme.endswith("s"):
        if given:
            raise ValueError(f"{given[0]} is for TLS, which {scheme}:// does not use; use {scheme}s://")
        return None
    if key_file is not None and cert_file is None:
        raise ValueError("key_file needs the cert_file that it belongs to")
    tls = TlsFiles(*(None if file is None else _readable(name, file) for name, file in files.items()))
    if given:
        tls.context()  # gRPC would find a wrong file only at the first call, and not name it
    return tls


def _readable(name: str, file: str | os.PathLike[str]) -> Path:
    if "-----BEGIN" in os.fsdecode(file):  # the error below would repeat a private key
        raise ValueError(f"{name} must be the path of a PEM file, not its text")
    path = Path(file).expanduser().absolute()
    try:
        path.open("rb").close()
    except OSError as failure:
        raise ValueError(f"cannot read {name} {path}: {failure.strerror}") from None
    return path
