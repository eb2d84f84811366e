"""The JSON Schema of covey.toml. `Project.run` also holds every test's suite against it."""

import json

import jsonschema_rs
import pytest
from support import REPOSITORY, schema_errors

from covey.suite import checks, definition, devices, fields, gangs, services, sources, typed


def test_the_command_prints_a_valid_schema(project):
    schema = json.loads(project.covey("schema").out)
    jsonschema_rs.meta.validate(schema)
    assert "TERM" in schema["definitions"]["TaskFields"]["properties"]["grace"]["description"]


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        (typed.TaskFields, definition.KEYS),
        (typed.Rule, ["when", *fields.PARSERS]),
        (typed.AxisTable, sources.KEYS),
        (typed.Gang, gangs.KEYS),
        (typed.Results, fields._RESULTS_KEYS["lines"]),
        (typed.CheckTable, checks._KEYS),
        (typed.ServiceFields, services.KEYS),
        (typed.AnyDevice, devices._COMMON),
    ],
)
def test_the_types_have_the_keys_that_are_parsed(kind, keys):
    assert kind.__annotations__.keys() == set(keys)


def test_the_examples_are_valid():
    suites = [*REPOSITORY.glob("examples/*/covey.toml"), REPOSITORY / "src/covey/cli/starter.toml"]
    assert len(suites) > 5 and not any(schema_errors(path.read_text()) for path in suites)


@pytest.mark.parametrize(
    "mistake",
    [
        "task.t.run = 'x'",
        "tasks.t.timout = 1",
        "tasks.t.cache = 'yes'",
        "tasks.t.output = 'stderr'",
        "tasks.t.exit = { 77 = 'skipped' }",
        "tasks.t.results = { file = 'r' }",
        "tasks.t.gang = { size = 2, preset = 'tf' }",
        "tasks.t.rules = [{ skip = 'no' }]",
        "tasks.t.rules = [{ when.n = 1, needs = 'x' }]",
        "axes.n = [{ cmd = 'x' }]",
        "axes.n.globs = '*'",
        "devices.d = { kind = 'ssh' }",
        "devices.d = { kind = 'ssh', host = 'h', prefix = [] }",
        "services.s.redy = []",
    ],
)
def test_a_mistake_is_marked(mistake):
    assert schema_errors(mistake)
