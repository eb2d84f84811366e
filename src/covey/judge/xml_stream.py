"""Parses XML as test runners write it: with control bytes, and several documents in one stream."""

import codecs
import re
from collections.abc import Callable, Iterator
from typing import IO
from xml.parsers import expat

from covey.judge.text import plain

CHUNK = 64 << 10
LONGEST_TAG = 32 << 20

_DECLARED_ENCODING = re.compile(rb"""<\?xml[^>]*?encoding=["']([\w.-]+)""")
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_REFERENCE = re.compile(r"&#(?:x([0-9A-Fa-f]{1,8})|([0-9]{1,10}));")
_UNFINISHED_REFERENCE = re.compile(r"&(?:#\w{0,10})?\Z")
_CONTROL_PICTURES = 0x2400
_ESCAPE_PICTURE = chr(_CONTROL_PICTURES + 0x1B)
_SECOND_DOCUMENT = expat.errors.codes[expat.errors.XML_ERROR_JUNK_AFTER_DOC_ELEMENT]


class BadXml(Exception):
    """Its text goes on from the document's name."""


def parse(
    stream: IO[bytes],
    on_start: Callable[[str, dict[str, str]], None],
    on_end: Callable[[str], None],
    on_text: Callable[[str], None],
) -> None:
    """Raises BadXml. A character that XML forbids arrives as its picture, such as U+241B for ESC."""

    def new_parser() -> "expat.XMLParserType":
        parser = expat.ParserCreate("utf-8")
        parser.buffer_text = True
        parser.StartDoctypeDeclHandler = _check_doctype
        parser.StartElementHandler = on_start
        parser.EndElementHandler = on_end
        parser.CharacterDataHandler = on_text
        return parser

    parser = new_parser()
    unparsed = bytearray()  # what the parser has been given, from its offset `parsed` on
    parsed = 0
    for chunk, is_last in _chunks(stream):
        unparsed += chunk
        while True:
            try:
                parser.Parse(chunk, is_last)
                break
            except expat.ExpatError as error:
                del unparsed[: parser.ErrorByteIndex - parsed]
                if error.code != _SECOND_DOCUMENT or not unparsed.removeprefix(codecs.BOM_UTF8).startswith(b"<"):
                    raise BadXml(f"is not well-formed XML: {error}") from None
            parser = new_parser()
            parsed = 0
            chunk = bytes(unparsed)
        if parser.CurrentByteIndex > parsed:
            del unparsed[: parser.CurrentByteIndex - parsed]
            parsed = parser.CurrentByteIndex
        if len(unparsed) > LONGEST_TAG:
            raise BadXml(f"has a tag of more than {LONGEST_TAG >> 20} MiB")


def without_colours(text: str) -> str:
    """Takes the colour codes out of a text that came through `parse`, or from pytest, which spells ESC as #x1B."""
    if _ESCAPE_PICTURE not in text and "#x1B[" not in text:
        return text
    return "\n".join(map(plain, text.replace(_ESCAPE_PICTURE, "\x1b").replace("#x1B[", "\x1b[").split("\n")))


def _chunks(stream: IO[bytes]) -> Iterator[tuple[bytes, bool]]:
    """Yields UTF-8 that holds only what XML allows, and whether it is the last."""
    stream.seek(0)
    data = stream.read(CHUNK)
    decoder = _decoder(data)
    held = ""
    size = CHUNK
    while True:
        try:
            text = held + decoder.decode(data, not data)
        except ValueError as error:
            raise BadXml(f"is not in the encoding that it declares: {error}") from None
        unfinished = _UNFINISHED_REFERENCE.search(text, max(0, len(text) - 12)) if data else None
        end = unfinished.start() if unfinished else len(text)
        held = text[end:]
        text = _FORBIDDEN.sub(_picture, _REFERENCE.sub(_allowed_reference, text[:end]))
        yield text.encode(), not data
        if not data:
            return
        # expat reads an unfinished tag anew with each chunk.
        size = CHUNK if ">" in text else min(2 * size, LONGEST_TAG)
        data = stream.read(size)


def _decoder(start: bytes) -> codecs.IncrementalDecoder:
    declared = _DECLARED_ENCODING.match(start)
    encoding = declared[1].decode() if declared else "utf-8"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif start[:2] in (b"<\0", b"\0<"):
        encoding = "utf-16-le" if start[0] else "utf-16-be"
    try:
        b"<".decode(encoding, "replace")  # which refuses codecs that are no text encodings
    except (LookupError, ValueError):
        raise BadXml(f"declares the unknown encoding {encoding!r}") from None
    return codecs.getincrementaldecoder(encoding)("replace")


def _allowed_reference(reference: re.Match[str]) -> str:
    code = int(reference[1], 16) if reference[1] else int(reference[2])
    char = chr(code) if code <= 0x10FFFF else "\ufffe"
    return char if _FORBIDDEN.match(char) else reference[0]


def _picture(forbidden: re.Match[str]) -> str:
    code = ord(forbidden[0])
    return chr(_CONTROL_PICTURES + code) if code < 0x20 else "\ufffd"


def _check_doctype(_name: str, system_id: str | None, _public_id: str | None, has_subset: int) -> None:
    if system_id or has_subset:
        raise BadXml("has a DTD, which could declare entities, and is refused")
