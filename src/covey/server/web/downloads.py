"""Answers with bytes that tasks have made. A browser saves them, and never shows them."""

import asyncio
import re
from typing import Any

from litestar import Response
from litestar.response import File

from covey.server.register import Entry
from covey.server.service import Service
from covey.server.stored import content_of

OCTETS = "application/octet-stream"
_HEADERS = {"content-security-policy": "default-src 'none'; sandbox"}


def attachment(content: bytes | str, name: str) -> Response[Any]:
    """`content` is the bytes, or a path."""
    name = re.sub(r"[^\w.+=-]", "_", name, flags=re.ASCII)[-100:]
    if isinstance(content, str):
        return File(content, filename=name, media_type=OCTETS, headers=_HEADERS)
    return Response(
        content, media_type=OCTETS, headers=_HEADERS | {"content-disposition": f'attachment; filename="{name}"'}
    )


async def kept_content(service: Service, entry: Entry, digest: str, name: str) -> Response[Any]:
    return attachment(await asyncio.to_thread(content_of, service.state.store(entry.owner), entry.number, digest), name)
