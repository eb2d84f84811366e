"""A mistake gives exit 2 and one message with the place and the fix, before anything runs."""

import shlex

import pytest
from hypothesis import given, settings, strategies as st

import covey
from covey.suite import axes, definition

pytestmark = pytest.mark.slow

START = '[axes]\ncc = ["gcc", { name = "tcc", flags = ["-b"] }]\n\n[tasks.t]\nrun = "touch ran; echo {cc}"\n'


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("timout = 1", "tasks.t.timout: unknown key; did you mean 'timeout'?"),
        (
            "timeout = 'soon'",
            "tasks.t.timeout: expected seconds above 0, or a time such as 90s, 5m or 1h30m, not 'soon'",
        ),
        ("timeout = nan", "tasks.t.timeout: expected seconds above 0"),
        ("retries = -1", "tasks.t.retries: expected a whole number from 0 to 1000, not -1"),
        ("exit = [0, 256]", "tasks.t.exit[1]: expected a whole number from 0 to 255, not 256"),
        ("exit = { 77 = 'skipp' }", "tasks.t.exit.77: unknown word 'skipp'; did you mean 'skip'?"),
        ("exit = []", "tasks.t.exit: expected statuses such as [0, 1]"),
        ("over = ['c']", "tasks.t.over[0]: there is no axis 'c'; did you mean 'cc'?"),
        ("cwd = '{scrach}'", "tasks.t.cwd: unknown placeholder {scrach}; did you mean 'scratch'?"),
        ("cwd = '{cc.flags}'", "tasks.t.cwd: {cc.flags}: cc=gcc has no field 'flags'"),
        ("skip = 'in {out}'", "tasks.t.skip: {out} exists only while a task runs"),
        ("env = { 'A=' = 1 }", "tasks.t.env: 'A=' cannot name a variable"),
        ('env = { A = "\\u0000" }', "tasks.t.env.A: a NUL character cannot reach a command"),
        ("expect = []", "tasks.t.expect: name a file"),
        ("loose = ['(']", "tasks.t.loose[0]: not a valid regex"),
        ("loose = ['x']", "tasks.t.loose: `loose` has no effect without `expect`"),
        ("scrub = ['a', 'b']", "tasks.t.scrub: expected a list of pairs"),
        ("scrub = [['a', '\\1']]", "tasks.t.scrub[0]: not a valid replacement"),
        ("results = 'tap'", "tasks.t.results: expected a table with a format"),
        ("results = { format = 'lines', pattern = 'x' }", "tasks.t.results.pattern: it needs the groups"),
        ("rules = [{ skip = 'x' }]", "tasks.t.rules[0]: a rule needs a condition"),
        ("rules = [{ when = { cc = 'gcc' } }]", "tasks.t.rules[0]: the rule changes nothing"),
        ("rules = [{ when = { c = 'x' }, skip = 'x' }]", "tasks.t.rules[0].when.c: there is no axis 'c'"),
        ("rules = [{ when = { case = 'x' }, timeout = 1 }]", "tasks.t.rules[0].timeout: a rule on cases can set only"),
        ("rules = [{ when = { listed = 'no' }, skip = 'x' }]", "tasks.t.rules[0].when.listed: there is no file no"),
        ("[task.u]", "task: unknown key; did you mean 'tasks'?"),
        ("[tasks.u]", "tasks.u: the task has no command"),
        ("[tasks.'a b']", "tasks.a b: a task's name is made of"),
    ],
)
def test_a_mistake_in_a_task_is_refused_with_its_place(project, line, message):
    assert project.suite(START + line).refusal("run").startswith(f"covey.toml:6: {message}")
    assert not (project / "ran").exists()


@pytest.mark.parametrize(
    ("axis", "message"),
    [
        ("x = []", "axes.x: there are no values"),
        ("x = [1, '1']", "axes.x: the value '1' comes twice"),
        ("x = 'a'", "axes.x: expected a list of values"),
        ("x = [{ n = 1 }]", "axes.x[0]: a value that is a table needs a name"),
        ("x = { glob = '*.c' }", "axes.x.glob: no file matches *.c"),
        ("x = { glob = '*', lines = 'a' }", "axes.x: an axis needs exactly one of"),
        ("x = { lines = 'no' }", "axes.x.lines: there is no file no"),
        ("x = { lines = '.' }", "axes.x.lines: cannot read .: Is a directory"),
        ("x = { lines = 'wide' }", "axes.x.lines: wide: it is UTF-16"),
        ("x = { lines = 'covey.toml', json = true }", "axes.x.lines: line 1 of covey.toml is not JSON"),
        (
            "x = { command = 'echo a; echo why >&2; exit 4' }",
            "axes.x.command: the command failed with exit status 4\n  why",
        ),
        ("x = { command = ['yes'] }", "axes.x.command: more than 10,000,000 lines"),
        ("x = { range = [2, 1] }", "axes.x.range: the range from 2 to 1 is empty"),
        ("x = { range = [1, 1_000_000_000_000] }", "axes.x.range: more than 10,000,000 values"),
        ("x = { lines = '{x}' }", "axes.x.lines: axes depend on each other in a circle: x -> x"),
        ("x = { values = [1], default = [2] }", "axes.x.default: x has no value '2'; valid: 1"),
        ("out = [1]", "axes.out: 'out' is reserved"),
    ],
)
def test_a_mistake_in_an_axis_is_refused_with_its_place(project, axis, message):
    project.write("wide", "a\n".encode("utf-16"))
    project.suite(f"[axes]\n{axis}\n[tasks.t]\nrun = 'echo {{x}}'")
    assert project.refusal("run").startswith(f"covey.toml:2: {message}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the suite has no task"),
        (
            b"[tasks.t]\nrun = true true",
            "not valid TOML: Expected newline or end of document after a statement (at line 2",
        ),
        (b'[tasks.t]\nrun = "\\d"', "single quotes"),
        (b"[tasks.t]\nrun = '\xe9'", "line 2 is not UTF-8"),
        ("[tasks.t]\nrun = 'x'".encode("utf-16"), "UTF-16"),
    ],
)
def test_a_file_that_is_no_suite_is_refused(project, content, message):
    project.write("covey.toml", content)
    assert message in project.refusal("run")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run -s cc=gc", "-s cc: cc has no value 'gc'; did you mean 'gcc'? valid: gcc, tcc"),
        ("run -s c=gcc", "-s c: there is no axis 'c'; did you mean 'cc'?"),
        ("run -s cc", "write AXIS=VALUE"),
        ("run -t x", "-t x: there is no such task; valid: t"),
        ("run -k gcc", "-k gcc matches no task; a pattern must match the whole id, so try -k '*gcc*'"),
        ("run -k '*' -k '*icc*'", "-k *icc* matches no task"),
        ("run --shard 0/2", "I from 1 to N"),
        ("run --timings covey.toml", "--timings balances shards; add --shard I/N"),
        ("run --shard 1/2 --timings covey.toml", "covey.toml:1: not a line that --json wrote"),
        ("run --baseline absent.jsonl", "cannot read absent.jsonl"),
        ("run --fail-on gone", "add --baseline FILE"),
        ("run --baseline covey.toml --fail-on new-red", "did you mean 'newly-red'?"),
        ("run -j 0", "-j: expected a whole number from 1 to 1048576, not 0"),
        ("run --timeout 5x", "--timeout: expected seconds"),
        ("run --max-failures 0", "--max-failures: expected"),
        ("run --jobz 1", "--jobs"),
        ("run -q -v", "contradict"),
        ("run --junit covey.toml", "would overwrite a suite"),
        ("run --junit . ", "that is a folder"),
        ("run --junit r --json ./r", "the same file"),
        ("run --scratch covey.toml", "cannot make the folder"),
        ("run no.toml", "no.toml: cannot read the suite: No such file"),
        ("run -a n=1", "-a needs a command after --"),
        ("run -a n=1 --", "there is no command after --"),
        ("run -a n -- true", "write AXIS=VALUES"),
        ("run -a n=1 -a n=2 -- true", "given twice"),
        ("run -a f=a.c b.c -- true", "quote a glob"),
        ("run -a 'f=*.c' -- true", "-a f: no file matches *.c"),
        ("run -a f=@- -- true", "-a f: there are no values"),
        ("run -a n=1,x -- 'touch ran; echo $(({n}))'", "must be an integer, not 'x'"),
        ("run -a a=1..4000 -a b=1..4000 -- true", "10,000,000 tasks at most, and this one has 16,000,000"),
        ("rn", "did you mean 'run'?"),
        ("show t", "there is no run in .covey"),
        ("init", "exists already"),
    ],
)
def test_a_mistake_on_the_command_line_is_refused_in_one_line(project, arguments, message):
    refusal = project.suite(START).refusal(*shlex.split(arguments))
    assert message in refusal
    assert "\n" not in refusal
    assert not (project / "ran").exists()


def test_a_field_that_a_value_lacks_is_fine_where_a_rule_spares_it(project):
    project.suite(START + "env.F = '{cc.flags}'\nrules = [{ when = { cc = 'gcc' }, skip = 'no flags' }]")
    assert project.run().verdicts == {"t[cc=gcc]": "skip", "t[cc=tcc]": "pass"}


WORDS = st.sampled_from(["", "{a}", "{a.b}", "{out}", "any", "tap", "1s", "(", "name", "format", "when", "a", "xfail"])
JUNK = st.recursive(
    WORDS | st.integers(-2, 300) | st.floats() | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=600)
@given(st.sampled_from([*definition.KEYS, *(key for key in axes.KEYS if key != "command")]), JUNK)
def test_any_value_of_any_key_is_taken_or_refused(key, value):
    source = {"range": [1, 2]} if key not in axes.SOURCES else {}
    suite = covey.Suite("/nonexistent")
    suite._add("axes", "a", source | ({key: value} if key in axes.KEYS else {}))
    suite.task("t", **{"run": "echo {a}", **({key: value} if key in definition.KEYS else {})})
    try:
        assert list(covey.list_tasks(suite))
    except covey.InputError as error:
        assert "axes.a" in str(error) or "tasks.t" in str(error)
