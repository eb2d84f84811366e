"""A suite with all that expanding it has read, so that a server makes the same tasks and reads or runs nothing."""

import json
import os
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from msgspec import DecodeError, Struct, msgpack
from msgspec.structs import replace

from covey.model.errors import InputError
from covey.model.request import RunOptions, RunRequest
from covey.suite.ad_hoc import from_recipe
from covey.suite.files import ErrorFactory, Number
from covey.suite.place import Place
from covey.suite.plan import Plan
from covey.suite.reader import NotRecorded, SourceReader
from covey.suite.suite import Suite, assembled, parts_of
from covey.system.walk import OnError

T = TypeVar("T")
_LARGEST_PART = 512 << 20


class SuiteBundle(Struct, forbid_unknown_fields=True):
    request: RunRequest
    ids: list[str] | None
    """Those that the selection is narrowed to."""
    options: RunOptions
    users_folder: bytes
    suite: bytes
    """JSON, which unlike MessagePack can hold names that are not UTF-8."""

    def plan(self) -> Plan:
        root, file, text, document, answers = json.loads(self.suite, object_hook=_untagged)
        recipe = self.request.recipe
        suite = (
            from_recipe(recipe) if recipe.kind == "command" else assembled(root, document, Place(file, text), recipe)
        )
        return Plan(suite, self.request.selection, self.request.forced, self.ids, _Recorded(answers, may_ask=False))


def make_bundle(
    suite: Suite, request: RunRequest, ids: list[str] | None, options: RunOptions
) -> tuple[SuiteBundle, Plan]:
    answers: dict[str, Any] = {}
    plan = Plan(suite, request.selection, request.forced, ids, _Recorded(answers, may_ask=True))
    plan.warnings()  # it reads further sources
    document, place = parts_of(suite)
    text = json.dumps([suite.root, place.file, place.text, _tagged(document), {"table": [*answers.items()]}])
    request = replace(
        request, recipe=replace(request.recipe, path=request.recipe.path or os.fsencode(suite.root), is_uploaded=True)
    )
    return SuiteBundle(request, ids, options, os.getcwdb(), text.encode()), plan


def unpack(data: bytes, kind: type[T]) -> T:
    try:
        inflater = zlib.decompressobj()
        return msgpack.decode(inflater.decompress(data, _LARGEST_PART), type=kind)
    except (zlib.error, DecodeError, RecursionError, UnicodeError) as error:
        raise InputError(f"the server cannot read the upload ({error}); use the server's version of covey") from None


class _Recorded(SourceReader):
    def __init__(self, answers: dict[str, Any], may_ask: bool) -> None:
        self._answers = answers
        self._may_ask = may_ask

    def glob(self, root: str, pattern: str, on_error: OnError) -> list[str]:
        return self._answer(f"glob {pattern}", lambda: SourceReader().glob(root, pattern, on_error))

    def lines(self, root: str, path: str, label: str, complain: ErrorFactory) -> list[str] | None:
        return self._answer(f"lines {path}", lambda: SourceReader().lines(root, path, label, complain))

    def output(self, root: str, argv: list[bytes], complain: ErrorFactory) -> list[str]:
        return self._answer(f"output {argv!r}", lambda: SourceReader().output(root, argv, complain))

    def _answer(self, question: str, ask: Callable[[], T]) -> T:
        if question not in self._answers:
            if not self._may_ask:
                raise NotRecorded
            self._answers[question] = ask()
        answer: T = self._answers[question]
        return answer


def _tagged(value: object) -> object:
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {"table": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return [*map(_tagged, value)]
    if isinstance(value, range):
        return {"range": [value.start, value.stop, value.step]}
    if isinstance(value, Number | int | float):
        return {"number": str(value)}
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


def _untagged(tagged: dict[str, Any]) -> object:
    ((tag, value),) = tagged.items()
    return dict(value) if tag == "table" else range(*value) if tag == "range" else Number(value)
