"""Answers with bytes that tasks have made. A browser saves them, and never shows them."""

import asyncio
import functools
import os
import re
from collections.abc import Iterator
from typing import IO, Any

from litestar import Response
from litestar.response import Stream

from covey.server.register import Entry
from covey.server.service import Operations
from covey.server.stored import content_of

OCTETS = "application/octet-stream"
_CHUNK = 1 << 18


def file_response(path: str, media_type: str, headers: dict[str, str]) -> Response[Any]:
    """It opens the file at once, since a newer one may soon take its name."""
    return _streamed(open(path, "rb"), media_type, headers)


def _streamed(file: IO[bytes], media_type: str, headers: dict[str, str]) -> Response[Any]:
    def chunks() -> Iterator[bytes]:
        with file:
            yield from iter(functools.partial(file.read, _CHUNK), b"")

    length = {"content-length": str(os.fstat(file.fileno()).st_size)}
    return Stream(chunks(), media_type=media_type, headers=headers | length)


def attachment(content: bytes | str | IO[bytes], name: str) -> Response[Any]:
    """`content` is the bytes, a path or an open file."""
    name = re.sub(r"[^\w.+=-]", "_", name, flags=re.ASCII)[-100:]
    headers = {"content-security-policy": "default-src 'none'; sandbox"}
    headers["content-disposition"] = f'attachment; filename="{name}"'
    if isinstance(content, str):
        return file_response(content, OCTETS, headers)
    if not isinstance(content, bytes):
        return _streamed(content, OCTETS, headers)
    return Response(content, media_type=OCTETS, headers=headers)


async def kept_content(service: Operations, entry: Entry, digest: str, name: str) -> Response[Any]:
    content = await asyncio.to_thread(lambda: content_of(service.state.store(entry.owner), entry.number, digest))
    return attachment(content, name)
