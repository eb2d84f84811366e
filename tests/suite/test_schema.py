"""The JSON Schema of covey.toml. `Project.run` also holds every test's suite against it."""

import json
import runpy

import jsonschema_rs
import pytest
from support import REPOSITORY, schema_errors

import covey
from covey.judge.formats import FORMATS
from covey.suite import axes, definition, fields, typed
from covey.suite.schema import suite_schema


def test_the_command_prints_a_valid_schema(project):
    jsonschema_rs.meta.validate(json.loads(project.covey("schema").out))


def test_the_schema_describes_a_field_as_its_declaration_does():
    schema = suite_schema()
    assert "TERM" in schema["definitions"]["TaskFields"]["properties"]["grace"]["description"]


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        (typed.TaskFields, definition.KEYS),
        (typed.RuleFields, ["when", *fields.FIELDS]),
        (typed.AxisTable, axes.KEYS),
        (typed.AxisFields, set(axes.KEYS) - {"values"}),
        (typed.ResultsFields, fields.RESULTS_KEYS),
    ],
)
def test_the_types_have_the_keys_that_are_parsed(kind, keys):
    assert kind.__annotations__.keys() == set(keys)


def test_the_generated_types_are_up_to_date():
    reference = runpy.run_path(REPOSITORY / "docs/reference.py")
    assert reference["TYPED"].read_text() == reference["typed_module"](), "run `make docs`"


def test_a_new_result_format_is_in_the_schema_and_is_parsed(monkeypatch):
    monkeypatch.setitem(FORMATS, "new", FORMATS["tap"])
    assert "new" in suite_schema()["definitions"]["ResultsFields"]["properties"]["format"]["enum"]
    assert list(covey.list_tasks(covey.Suite().task("t", run="true", results={"format": "new"})))


def test_the_examples_are_valid():
    suites = [*REPOSITORY.glob("examples/*/covey.toml"), REPOSITORY / "src/covey/cli/starter.toml"]
    assert len(suites) > 5
    assert not any(schema_errors(path.read_text()) for path in suites)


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
