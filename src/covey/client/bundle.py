"""Packs a suite with the answers of its sources, so that a server makes the same tasks without reading any."""

import json
import os
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from msgspec import DecodeError, Struct, msgpack
from msgspec.structs import replace

from covey.model.errors import InputError
from covey.model.request import RunOptions, RunRequest
from covey.suite.ad_hoc import from_source
from covey.suite.files import SpelledNumber
from covey.suite.place import Place
from covey.suite.plan import Plan
from covey.suite.reader import NotRecorded, SourceReader
from covey.suite.suite import Suite, document_of, make_suite

T = TypeVar("T")
_MAX_PART_BYTES = 512 << 20


class SuiteBundle(Struct, forbid_unknown_fields=True):
    """What a client uploads to describe a run: the request, the suite, and the answers of its sources."""

    request: RunRequest
    ids: list[str] | None
    """The ids that the selection is narrowed to."""
    options: RunOptions
    users_folder: bytes
    suite: bytes
    """JSON, which unlike MessagePack can hold names that are not UTF-8."""

    def plan(self) -> Plan:
        root, file, text, document, answers = json.loads(self.suite, object_hook=_untagged)
        request = self.request
        if request.source.kind == "command":
            suite = from_source(request.source)
        else:
            suite = make_suite(root, document, Place(file, text), request.source)
        reader = _RecordingReader(answers, may_read=False)
        return Plan(suite, request.selection, request.forced, only=self.ids, reader=reader)


def make_bundle(
    suite: Suite, request: RunRequest, ids: list[str] | None, options: RunOptions
) -> tuple[SuiteBundle, Plan]:
    """Expands a suite on the client, and returns its bundle and its plan."""
    answers: dict[str, Any] = {}
    plan = Plan(suite, request.selection, request.forced, only=ids, reader=_RecordingReader(answers, may_read=True))
    plan.warnings()  # it reads further sources
    document, place = document_of(suite)
    text = json.dumps([suite.root, place.file, place.text, _tagged(document), {"table": [*answers.items()]}])
    source = replace(request.source, path=request.source.path or os.fsencode(suite.root), is_uploaded=True)
    request = replace(request, source=source)
    plan.describe_in(request)
    return SuiteBundle(request, ids, options, users_folder=os.getcwdb(), suite=text.encode()), plan


def unpack(data: bytes, kind: type[T]) -> T:
    """Inflates and decodes one part of an upload. Raises InputError."""
    try:
        inflater = zlib.decompressobj()
        return msgpack.decode(inflater.decompress(data, _MAX_PART_BYTES), type=kind)
    except (zlib.error, DecodeError, RecursionError, UnicodeError) as error:
        raise InputError(f"the server cannot read the upload ({error}); use the server's version of covey") from None


class _RecordingReader(SourceReader):
    """A reader that keeps each answer in `answers` on a client, and gives only those answers on a server."""

    def __init__(self, answers: dict[str, Any], may_read: bool) -> None:
        self._answers = answers
        self._may_read = may_read

    def read(self, key: str, function: Callable[[], T]) -> T:
        if key not in self._answers:
            if not self._may_read:
                raise NotRecorded
            self._answers[key] = function()
        answer: T = self._answers[key]
        return answer


def _tagged(value: object) -> object:
    """Returns a suite's document as JSON data, in which tables, ranges and spelled numbers are objects of one key."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {"table": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return [*map(_tagged, value)]
    if isinstance(value, range):
        return {"range": [value.start, value.stop, value.step]}
    if isinstance(value, SpelledNumber | int | float):
        return {"number": str(value)}
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


def _untagged(tagged: dict[str, Any]) -> object:
    """Undoes `_tagged` for one JSON object."""
    ((tag, value),) = tagged.items()
    if tag == "table":
        return dict(value)
    return range(*value) if tag == "range" else SpelledNumber(value)
