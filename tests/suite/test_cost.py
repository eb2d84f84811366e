"""Large suites cost in proportion to their size, and those beyond a limit are refused."""

import cProfile
import json
import pstats
import random
import re

import pytest

import covey
from covey.coordinator.order import urgent_first
from covey.model.ids import escape, value_matcher
from covey.model.request import Selection
from covey.suite.axis_values import ValueIndex
from covey.suite.place import Place
from covey.suite.plan import Plan
from covey.suite.suite import load


def calls_in(work):
    """Counts calls of functions, which unlike time do not depend on what else the machine does."""
    re.purge()  # or a measurement would be spared the patterns that the one before it has compiled
    profile = cProfile.Profile()
    profile.runcall(work)
    return pstats.Stats(profile).total_calls


def plan_of(project, text):
    project.suite(text)
    return Plan(load("covey.toml"), Selection(), {})


def all_to_all(count):
    return f"""
        axes = {{ a.range = [1, {count}], b.range = [1, {count}] }}
        tasks.x = {{ run = ["true", "{{a}}"], skip = "x" }}
        tasks.own = {{ run = ["true", "{{b}}"], skip = "own" }}
        tasks.y = {{ run = ["true", "{{b}}"], needs = ["x", "own"] }}
    """


def test_tasks_that_need_the_same_others_cost_linearly(project):
    def cost(count):
        plan = plan_of(project, all_to_all(count))
        history = {f"y[b={number}]": (True, number) for number in range(1, count + 1)}
        state = f"state{count}"
        costs = [
            calls_in(lambda: covey.run(state=state)),
            calls_in(lambda: covey.run(state=state, resume=True)),
            calls_in(lambda: urgent_first(plan, history)),
        ]
        assert covey.open_run(state=state).result("y[b=2]").reason == f"needs x[a=1] (skip) and {count} more"
        return costs

    cost(20)  # for the imports
    assert all(large < 5 * small for small, large in zip(cost(100), cost(400), strict=True))


def test_a_task_waits_for_all_of_a_large_group_whatever_their_order(project):
    project.suite("""
        axes = { a.range = [1, 20], b.range = [1, 3] }
        tasks.x.run = "test {a} != 1 || sleep 0.3; touch done{a}"
        tasks.y = { run = "test $(ls done* | wc -l) = 20 # {b}", needs = "x", over = "b" }
    """)
    assert project.run("-j3").status == 0


def test_urgency_passes_through_a_large_group_to_what_it_needs(project):
    plan = plan_of(
        project,
        'tasks.first.run = "true"\n'
        + all_to_all(20).replace('skip = "x"', 'needs = "base"')
        + 'tasks.base.run = "true"',
    )
    order, _ = urgent_first(plan, {"y[b=7]": (True, 1.0), "x[a=5]": (False, 2.0), "first": (False, 9.0)})
    ids = [plan.task(position).id for position in order]
    assert ids[:2] == ["base", "x[a=5]"]
    assert ids[21:24] == ["own[b=7]", "y[b=7]", "first"]


@pytest.mark.parametrize("condition", ['n = "{}"', 'n = "{}?"', 'n = "*{}x"', 'n = "{}", cc = ["gcc", "t*"]'])
def test_rules_cost_linearly_also_if_they_are_stale(project, condition):
    def cost(count):
        first = 10_000  # so that the values of both sizes are as long
        rules = (f"[[tasks.t.rules]]\nwhen = {{ {condition.format(first + n)} }}\ntimeout = 5\n" for n in range(count))
        axes = f'axes = {{ n.range = [{first}, {first + count}], cc = ["gcc"] }}\n'

        def work():
            plan = plan_of(project, axes + '[tasks.t]\nrun = "true {n} {cc}"\n' + "".join(rules))
            plan.warnings()
            for position in plan.matrix.positions():
                plan.task(position)

        return calls_in(work)

    cost(10)  # for the imports
    assert cost(200) < 5 * cost(50)


@pytest.mark.parametrize("seed", range(5))
def test_the_index_finds_the_patterns_that_match(seed):
    rng = random.Random(seed)
    patterns = ["".join(rng.choices(["a", "b", ",", "%2C", "[", "*", "?"], k=rng.randrange(5))) for _ in range(80)]
    index = ValueIndex(patterns)
    matchers = {pattern: value_matcher([pattern]) for pattern in patterns}
    for _ in range(200):
        value = escape("".join(rng.choices("ab,[", k=rng.randrange(5))))
        assert index.matching(value) == {pattern for pattern, matches in matchers.items() if matches(value)}


@pytest.mark.parametrize("seed", range(5))
def test_of_many_rules_the_last_that_matches_counts(project, seed):
    rng = random.Random(seed)
    choices = [*map(str, range(1, 21)), "1*", "*2", "?", "??"]
    conditions = [
        {axis: rng.sample(choices, rng.choice([1, 2, 20])) for axis in rng.sample("abc", rng.randint(2, 3))}
        for _ in range(30)
    ]
    text = 'axes = { a.range = [8, 14], b.range = [8, 14], c.range = [8, 14] }\n[tasks.t]\nrun = "true {a} {b} {c}"\n'
    for number, condition in enumerate(conditions):
        when = ", ".join(f"{axis} = {json.dumps(patterns)}" for axis, patterns in condition.items())
        text += f'[[tasks.t.rules]]\nwhen = {{ {when} }}\nskip = "rule {number}"\n'
    plan = plan_of(project, text)
    matchers = [{axis: value_matcher(patterns) for axis, patterns in each.items()} for each in conditions]
    for position in plan.matrix.positions():
        point = plan.matrix.at(position)[1]
        matching = [n for n, each in enumerate(matchers) if all(test(point[axis]) for axis, test in each.items())]
        assert plan.task(position).skip == (f"rule {matching[-1]}" if matching else "")


def test_a_message_names_the_line_whatever_stands_before_it():
    text = '''[tasks.t]
run = """
[[tasks.t.rules]] " ]
"""
[[tasks.t.rules]]  # [
when.n = '{'
[[tasks.t.rules]]
[tasks.t.rules.when]
n = 2
[tasks."u.v"]
rules = [
  # xfail
  { xfail = "x" },
]'''
    lines = {
        ("t", "rules", 0): 5,
        ("t", "rules", 1): 7,
        ("t", "rules", 1, "when", "n"): 9,
        ("u.v", "rules", 0, "xfail"): 13,
    }
    for path, line in lines.items():
        assert str(Place("f", text, ("tasks", *path))).startswith(f"f:{line}: ")


@pytest.mark.parametrize("values", ["1..9000000,10000000..19000000", "a,00000001..9999999,b", "1..6000000,1..6000000"])
def test_joined_ranges_are_counted_before_they_are_spelled_out(project, values):
    limited = ["sh", "-c", 'ulimit -t 5; exec "$@"', "sh"]
    outcome = project.covey("list", "-a", f"n={values}", launcher=limited)
    assert outcome.status == 2
    assert "more than 10,000,000 values" in outcome.err


@pytest.mark.parametrize(
    ("suite", "limit"),
    [
        ('axes.a.lines = "long"', "131,072 is the limit"),
        ('axes.a = { lines = "long.jsonl", json = true }', "131,072 is the limit"),
        ('axes.a = [1]\ndefaults.rules = [{ when.listed = "long", skip = "x" }]', "long:1: "),
        ('axes.a = { lines = "deep.jsonl", json = true }', "nested more than 64 deep"),
        ("a." * 5000 + "a = 1", "more than 64 parts"),
        ("[" + ' "a" . ' * 5000 + "a]", "more than 64 parts"),
        ("x = { " + "'a'." * 5000 + "a = 1 }", "more than 64 parts"),
        ("".join(f"axes.a{n} = [1]\n" for n in range(2000)), "more than 256 axes"),
        ("".join(f'axes.a{n}.values = ["{{a{n + 1}}}"]\n' for n in range(255)) + "axes.a255 = [1]", "32 axes depend"),
    ],
    ids=range(9),
)
def test_input_beyond_a_limit_gets_a_short_refusal_that_names_it(project, suite, limit):
    project.write("long", "x" * 200_000)
    project.write("long.jsonl", json.dumps({"name": "x" * 200_000}))
    project.write("deep.jsonl", '{"name":"a",' + '"b":{' * 500 + "}" * 501)
    message = project.suite(f'{suite}\n[tasks.t]\nrun = "true {{a}}"').refusal("list")
    assert limit in message
    assert len(message) < 500


def test_many_dots_in_a_string_or_a_comment_are_no_long_key(project):
    dots = "a." * 100
    project.suite(f"# {dots}\ntasks.t.run = '''\n: {dots}'''\ntasks.u.run = \": \\\"{dots}\"")
    assert project.ids() == ["t", "u"]


def test_a_childs_name_has_a_limit(project):
    project.write("line", json.dumps({"name": "x" * 200_000, "run": "true"}))
    assert "131,072 is the limit" in project.task('run = "cat line >{children}"').only["reason"]
