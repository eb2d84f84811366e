"""A cluster's address and its one certificate, which all members show to each other."""

import contextlib
import datetime
import os
import re
import ssl

from distributed import Security
from msgspec import DecodeError, Struct, json

from covey.model.errors import InputError

JOIN_FILE = "join.json"
_LARGEST = 16 << 20


class Join(Struct):
    """A scheduler file of Dask's reads as one without a certificate."""

    address: str
    certificate: str = ""
    key: str = ""

    def security(self) -> Security | None:
        if not self.certificate:
            return None
        pairs = {"cert": self.certificate, "key": self.key}
        roles = {f"tls_{role}_{part}": pairs[part] for role in ("client", "scheduler", "worker") for part in pairs}
        return Security(require_encryption=True, tls_ca_file=self.certificate, **roles)


def read_join(path: str, advice: str = "give the join.json of `covey scheduler`, or Dask's scheduler file") -> Join:
    try:
        with open(path, encoding="utf-8-sig") as file:
            join = json.decode(file.read(_LARGEST), type=Join)
        if not re.match(r"\w+://", join.address) or (join.certificate and "\n" not in join.key):
            raise ValueError("it has no address, or no key")
        if security := join.security():
            security.get_connection_args("client")
    except (DecodeError, ValueError, ssl.SSLError) as error:
        raise InputError(f"{path} is damaged or no join file ({error}); {advice}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; {advice}") from None
    return join


def write_join(join: Join, path: str) -> None:
    """Whole or not at all, since workers may be waiting for it."""
    partial = f"{path}.{os.urandom(4).hex()}"
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(json.format(json.encode(join)) + b"\n")
        os.rename(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)


def new_join() -> Join:
    """Dask's own throwaway certificate ends after a year, and is refused by a host whose clock is a little behind."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization as s
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"covey {os.urandom(8).hex()}")])
    since, until = now - datetime.timedelta(days=2), now + datetime.timedelta(days=3650)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), since, until)
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(s.Encoding.PEM)
    return Join(
        "", certificate.decode(), key.private_bytes(s.Encoding.PEM, s.PrivateFormat.PKCS8, s.NoEncryption()).decode()
    )
