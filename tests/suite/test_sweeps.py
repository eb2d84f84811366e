"""Axes from spreadsheets and from formulas, and --sample."""

import itertools
from collections import Counter

import pytest

import covey
from covey.suite.sampling import draws

CLEAN = "name,kernel,lr\nsmall,rbf,0.5\nlarge,poly 3,1e-05\n"
ROWS = {"small": {"cfg.kernel": "rbf", "cfg.lr": "0.5"}, "large": {"cfg.kernel": "poly 3", "cfg.lr": "1e-05"}}


def values_of(project, source):
    project.suite(f"axes.x = {{ {source} }}\ntasks.t.run = 'true {{x}}'")
    return [id[4:-1] for id in covey.list_tasks()]


def rows_of(project, content, options=""):
    project.write("sheet.csv", content)
    project.suite(f"axes.cfg = {{ csv = 'sheet.csv'{options} }}\ntasks.t = {{ run = 'true {{cfg}}', skip = 'x' }}")
    return {result.axes["cfg"]: result.fields for result in covey.run().results()}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").rstrip(),
        "sep=|\n" + CLEAN.replace(",", "|"),
        CLEAN.replace("\n", "\n,,\n\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace(",", " , ").replace("name", "Name"),
        "Sweep of May, second try\n\n" + CLEAN.replace(",", ";"),
        "My sweep,,\n" + CLEAN,
        "My sweep\nExported,today\n\n" + CLEAN,
        "# a comment, with, three commas,\n" + CLEAN,
        ",name,kernel,lr\n0,small,rbf,0.5\n1,large,poly 3,1e-05\n",
        '"name","kernel","lr"\n"small","rbf","0.5"\n"large","poly 3","1e-05"\n',
    ],
)
def test_a_sheet_reads_the_same_however_it_was_saved(project, content):
    assert rows_of(project, content) == ROWS


def test_rows_without_a_name_are_called_by_their_cells(project):
    assert rows_of(project, 'learning rate,flags\n0.1,"-a,\n-b"\n') == {
        "0.1_-a,\n-b": {"cfg.learning_rate": "0.1", "cfg.flags": "-a,\n-b"}
    }
    assert (
        list(rows_of(project, "Rates\n\nlr\n0.1\n0.2\n")) == list(rows_of(project, "lr\n0.1\n0.2\n")) == ["0.1", "0.2"]
    )


def test_a_comma_in_a_number_is_the_suites_to_explain(project):
    content = "name;lr\na;0,5\n"
    with pytest.raises(covey.InputError, match="line 2 has 0,5 for lr, which may have a decimal comma"):
        rows_of(project, content)
    assert rows_of(project, content, ", decimal = ','") == {"a": {"cfg.lr": "0.5"}}
    assert rows_of(project, content, ", decimal = '.'") == {"a": {"cfg.lr": "0,5"}}
    assert rows_of(project, "lr\n0,5\n0,25\n", ", decimal = ','").keys() == {"0.5", "0.25"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "small,rbf,2\n", "lines 2 and 4 would both be called 'small'"),
        (CLEAN + "x,rbf,2,3\n", "line 4 has '3' in a column without a name"),
        (CLEAN + "x,rbf\n", "line 4 has fewer cells"),
        (CLEAN + "Total,,0.5\n", "line 4 looks like a note or a total"),
        (CLEAN + "x,rbf,#DIV/0!\n", "where a formula has failed"),
        (CLEAN + CLEAN, "line 4 repeats the header"),
        (CLEAN + 'x,"rbf,2\n', "line 4 is no CSV"),
        (CLEAN.partition("\n")[2], "has the number 0.5 where a column's name should be"),
        ("a,b\n-,(ms)\n1,2\n", "line 2 looks like units"),
        ("0.1,32\n0.2,64\n", "add a header"),
        ("a,a\n1,2\n", "two columns called 'a'"),
        ("a,b\n", "sheet.csv has no rows"),
        (CLEAN.replace("rbf", "é").encode("cp1252"), "line 2 is not UTF-8"),
        (CLEAN.encode("utf-16"), "it is UTF-16"),
        (b"PK\3\4\0", "it is a workbook"),
    ],
)
def test_a_doubtful_sheet_is_refused_with_its_cause(project, content, message):
    with pytest.raises(covey.InputError, match=message):
        rows_of(project, content)


@pytest.mark.parametrize(
    ("source", "values"),
    [
        ("logspace = [1e-5, 1e-1, 5]", "1e-05 0.0001 0.001 0.01 0.1"),
        ("logspace = [1, 10, 3]", "1 3.16228 10"),
        ("logspace = [1024, 16777216, 3]", "1024 131072 16777216"),
        ("linspace = [-0.3, 0.3, 7]", "-0.3 -0.2 -0.1 0 0.1 0.2 0.3"),
        ("linspace = [1, 1.000001, 3]", "1 1.0000005 1.000001"),
        ("range = [0, 100, 30]", "0 30 60 90"),
        ("range = [0.1, 0.3, 0.1]", "0.1 0.2 0.3"),
        ("range = [3, 1, -1]", "3 2 1"),
    ],
)
def test_computed_numbers_are_spelled_tidily(project, source, values):
    assert values_of(project, source) == values.split()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("logspace = [-5, -1, 5]", "not exponents"),
        ("linspace = [1, 1, 2]", "would not all differ"),
        ("linspace = [0, inf, 2]", "a finite number"),
        ("linspace = [0, 1, 100_000_000]", "more than 10,000,000 values"),
        ("range = [0, 1, 1e-300]", "more than 10,000,000 values"),
        ("range = [0, 1, 0]", "the step is 0"),
        ("range = [0.1, 0.5]", "add a step"),
    ],
)
def test_impossible_numbers_are_refused(project, source, message):
    with pytest.raises(covey.InputError, match=message):
        values_of(project, source)


def test_a_range_of_fractions_on_the_command_line_needs_its_step(project):
    assert project.ids("-a", "x=0.1..0.3..0.1,1") == [f"cmd[x={x}]" for x in (0.1, 0.2, 0.3, 1)]
    assert "is a single value" in project.covey("list", "-a", "x=0.1..0.5").err
    assert project.covey("list", "-a", r"x=0.1\..0.5").err == ""


HUGE = """
    axes = { a.range = [1, 9_000_000], b.range = [1, 9_000_000], c.range = [1, 9_000_000], cc = ["x", "y"] }
    tasks.build.run = "echo {cc} >{out}/f"
    tasks.t = { run = "cat {needs.build}/f; echo {a} {b} {c}; test ! -e broken || test {cc} = x", expect = "{a}.txt" }
"""


def test_a_sample_is_drawn_from_any_matrix_and_a_larger_one_extends_it(project):
    project.suite(HUGE)
    small, large, other = (set(covey.list_tasks(sample=n, seed=seed)) for n, seed in ((10, 1), (30, 1), (30, 2)))
    assert (len(small), len(large), len(large & other)) == (12, 32, 2)
    assert small < large
    assert "draw from it with --sample" in project.refusal("run")


def test_a_sample_holds_for_resume_failed_and_accept(project):
    project.suite(HUGE)
    first = project.run("--sample", "6", "--seed", "3")
    assert "--sample 6 --seed 3 has left out 1,457,999,999,999,999,999,994 of the tasks" in first.out
    assert project.covey("accept").out.endswith("Wrote 6 files\n")
    assert project.run("--failed").verdicts == dict.fromkeys(first.verdicts, "pass")
    assert project.run("--resume", "--run", "1").verdicts.keys() == first.verdicts.keys()
    more = project.run("--resume", "--run", "1", "--sample", "9")
    assert Counter(more.verdicts.values()) == {"pass": 8, "new": 3}
    assert "give no other" in project.refusal("run", "--resume", "--run", "1", "--sample", "3")


def test_a_sample_of_all_says_so(project):
    assert "leaves nothing out" in project.run("--sample", "5", "-a", "n=1..3", "--", "true").out


def test_draws_are_even_and_never_repeat():
    assert sorted(draws(100, 0)) == list(range(100))
    firsts = Counter(pair for seed in range(2400) for pair in [tuple(itertools.islice(draws(4, seed), 2))])
    assert len(firsts) == 12
    assert 150 < min(firsts.values()) < max(firsts.values()) < 250
    assert list(itertools.islice(draws(1000, 1), 3)) == [949, 552, 349]  # a stored run's resume needs the same draws
