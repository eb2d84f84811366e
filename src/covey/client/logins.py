"""The tokens that `covey login` keeps, in a file that only its owner can read."""

import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import DecodeError, Struct, json

from covey.model.errors import InputError
from covey.system.fs import write_atomically


class Login(Struct, omit_defaults=True):
    """What is kept for one server."""

    token: str = ""
    ca: str = ""  # a file with the certificate to trust


def plain_url(url: str) -> str:
    """Returns the one spelling of a server's URL under which its login is kept. Raises InputError."""
    try:
        parts = urlsplit(url.strip())
        port = "" if parts.port in (None, {"http": 80, "https": 443}.get(parts.scheme)) else f":{parts.port}"
    except ValueError:
        parts = urlsplit("")
        port = ""
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or re.search(r"\s", url.strip()):
        raise InputError(f"{url} is no server's URL; write it as https://HOST:PORT, or http:// on loopback")
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    if parts.path.strip("/") or parts.query:
        raise InputError(f"{url} is more than a server's URL; write {parts.scheme}://{host}{port}")
    return f"{parts.scheme}://{host}{port}"


def _path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "covey", "logins.json")


def logins() -> dict[str, Login]:
    """Returns the logins by URL, the latest last."""
    try:
        return json.decode(_path().read_text("utf-8-sig"), type=dict[str, Login])
    except FileNotFoundError:
        return {}
    except (DecodeError, UnicodeError) as error:
        raise InputError(f"{_path()} is damaged ({error}); remove it, and log in again") from None


def save_login(url: str, login: Login) -> None:
    saved = logins()
    saved.pop(url, None)  # so that it comes last
    saved[url] = login
    _path().parent.mkdir(0o700, parents=True, exist_ok=True)
    write_atomically(os.fspath(_path()), json.format(json.encode(saved)), mode=0o600)


def latest_url() -> str:
    if saved := logins():
        return list(saved)[-1]
    raise InputError("name the server with --on URL, or log in with `covey login URL`")
