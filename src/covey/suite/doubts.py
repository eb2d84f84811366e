"""Finds what is allowed in a suite but is most likely a slip, and could leave something untested."""

import re
from collections.abc import Iterator, Mapping

from covey.model.matrix import Matrix
from covey.model.request import Selection
from covey.model.text import to_text
from covey.suite.axes import Axes
from covey.suite.definition import Definition


def doubts(axes: Axes, definitions: Mapping[str, Definition], matrix: Matrix, selection: Selection) -> Iterator[str]:
    used = {axis for definition in definitions.values() for axis in definition.axes}
    for name, source in axes.sources.items():
        yield from source.warnings
        if name not in used:
            yield f"{source.place}: no task uses this axis; name it as {{{name}}} or in `over`"
    yield from (run.warning(trap) for run, trap in axes.names.traps.values())
    for name, space in matrix.spaces.items():
        definition = definitions[name]
        if not space.size and not selection.values:
            yield f"{definition.place}: the task does not run, since one of its axes has no values"
        text = " ".join(map(to_text, definition.command_texts()))
        for found in re.finditer(r"\$\{([\w-]+)\}|(?<![${])\{([\w-]+)[:!][^\s{}]+\}", text):
            axis = found[1] or found[2]
            if axis in axes.sources and not (found[1] and definition.sets_variable(axis)):
                yield f"{definition.place}: {found[0]} is left as it is; the axis's value is {{{axis}}}"
