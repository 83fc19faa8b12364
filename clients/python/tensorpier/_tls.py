"""The files that a client's TLS is made from."""

import os
import ssl
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn, TypeAlias

File: TypeAlias = str | os.PathLike[str] | None

# The names that `openssl rehash` gives. OpenSSL reads no other file of a folder.
_HASHED_NAME = "[0-9a-f]" * 8 + ".[0-9]"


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

    def authorities(self) -> bytes:
        """What `context` trusts, as PEM for gRPC, which would otherwise use a list of its own."""
        if self.ca_file is not None:
            return self.ca_file.read_bytes()
        # A context cannot list them: it reads folders only during a handshake, and omits self-signed servers.
        paths = ssl.get_default_verify_paths()
        files = [Path(paths.cafile)] if paths.cafile else []
        for folder in filter(None, os.environ.get(paths.openssl_capath_env, paths.openssl_capath).split(os.pathsep)):
            files += Path(folder).glob(_HASHED_NAME)
        checker, found = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), []
        for file in files:
            with suppress(OSError):  # OpenSSL skips a bad file, where gRPC would drop all that follow it
                checker.load_verify_locations(file)
                found.append(file.read_bytes())
        return b"\n".join(found)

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
