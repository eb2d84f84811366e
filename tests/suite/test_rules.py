"""Rules on axes and cases, from the suite and from files."""

import pytest

AXES = '[axes]\ncc = ["gcc", "tcc"]\nn = [1, 2]\n'
TAP = "run = 'printf \"1..3\\\\nok a\\\\nnot ok b\\\\nnot ok b\\\\n\"; exit 1'\nresults.format = 'tap'\n"


def warnings(outcome):
    lines = (outcome.out + outcome.err).splitlines()
    return [line.removeprefix("warning: ") for line in lines if line.startswith("warning: ")]


def test_later_rules_win_and_defaults_come_first(project):
    project.suite(f"""{AXES}
        [[defaults.rules]]
        when = {{ cc = "*cc" }}
        xfail = "all"
        env.CC = "{{cc}}"
        [tasks.lint]
        run = "true"
        [tasks.t]
        run = "test $CC-$X = tcc-2"
        over = ["cc", "n"]
        rules = [
          {{ when = {{ cc = "tcc", n = [2] }}, xfail = false, env.X = "{{n}}" }},
          {{ when = {{ cc = "gcc", n = 1 }}, skip = "not {{cc}}" }},
        ]
    """)
    outcome = project.run()
    assert list(outcome.verdicts.values()) == ["pass", "skip", "xfail", "xfail", "pass"]
    assert outcome.entries["t[cc=gcc,n=1]"]["reason"] == "not gcc"
    assert not warnings(outcome)


def test_flags_outrank_the_suite_and_its_rules(project):
    project.suite(f"{AXES}[tasks.t]\nrun = 'sleep 9{{n}}'\nrules = [{{ when.n = 1, timeout = 500, retries = 9 }}]")
    outcome = project.run("--timeout", "0.1", "--retries", "1")
    assert [(task["verdict"], task["attempts"]) for task in outcome.tasks] == [("timeout", 2)] * 2


@pytest.mark.parametrize(
    ("rule", "verdicts"),
    [
        ("when.case = 'b*', xfail = 'x'", "pass pass xfail xfail"),
        ("when.case = 'b', xfail = 'x'", "fail pass xfail fail"),
        ("when.case = '*', xfail = 'x'", "xpass xpass xfail xfail"),
        ("when.case = ['b', 'b#2'], skip = 'x'", "pass pass skip skip"),
    ],
)
def test_a_rule_on_cases_marks_those_that_it_matches(project, rule, verdicts):
    assert list(project.task(f"{TAP}rules = [{{ {rule} }}]").verdicts.values()) == verdicts.split()


def test_a_list_of_ids_marks_tasks_and_cases(project):
    project.write("known/tcc.txt", "\ufeff# known\r\n\r\nt[cc=tcc]::b  # bug 1\r\n*::b#2\r\nu[cc=tcc] # crashes é")
    project.suite(f"""
        axes.cc = ["gcc", "tcc"]
        [defaults]
        over = "cc"
        rules = [{{ when.listed = "known/{{cc}}.txt", xfail = "listed" }}]
        [tasks.u]
        run = "false"
        [tasks.t]
        {TAP}
    """)
    outcome = project.run()
    assert {id: entry["reason"] for id, entry in outcome.entries.items() if entry["verdict"] == "xfail"} == {
        "u[cc=tcc]": "crashes é",
        "t[cc=tcc]::b": "bug 1",
        "t[cc=tcc]::b#2": "listed",
    }
    assert [task["verdict"] for task in outcome.tasks] == ["fail", "xfail", "fail", "pass"]
    assert not warnings(outcome)


def test_what_matches_nothing_is_reported(project):
    project.write("known", "t[cc=tcc]::b\nt[cc=icc]\n*pcc*]\nt[cc=tcc]::gone\n")
    project.suite(f"""{AXES}[tasks.t]\nover = "cc"\n{TAP}rules = [
          {{ when.cc = "icc", skip = "x" }},
          {{ when.cc = ["tcc", "pcc"], timeout = 99 }},
          {{ when.n = 1, skip = "x" }},
          {{ when.case = "c", skip = "x" }},
          {{ when.listed = "known", xfail = "x" }},
        ]""")
    always = [
        "covey.toml:3: axes.n: no task uses this axis; name it as {n} or in `over`",
        "covey.toml:8: tasks.t.rules[0]: the rule matches no task",
        "covey.toml:8: tasks.t.rules[1]: cc has no value that matches 'pcc'",
        "covey.toml:8: tasks.t.rules[2]: the rule matches no task",
        "known:2: t[cc=icc] matches nothing",
        "known:3: *pcc*] matches nothing",
    ]
    once_cases_are_known = [
        "covey.toml:8: tasks.t.rules[3]: the rule matches no case",
        "known:4: t[cc=tcc]::gone matches nothing",
    ]
    assert sorted(warnings(project.run())) == sorted(always + once_cases_are_known)
    assert warnings(project.covey("list")) == warnings(project.run("-s", "cc=gcc")) == always


def test_likely_slips_are_reported(project):
    project.write("a.c")
    project.suite("""
        [axes]
        lr = [1, 2]
        n = [1]
        f = { glob = ["*.c", "typo/*.c"] }
        args = { lines = "{f}.args", optional = true }
        [tasks]
        t.run = "echo ${lr} {n:03d}; n={n}; echo ${n}"
        u.run = "echo {args}"
    """)
    assert [text.split(": ", 1)[1] for text in warnings(project.run())] == [
        "axes.lr: no task uses this axis; name it as {lr} or in `over`",
        "axes.f.glob: no file matches typo/*.c",
        "tasks.t: ${lr} is left as it is; the axis's value is {lr}",
        "tasks.t: {n:03d} is left as it is; the axis's value is {n}",
        "tasks.u: the task does not run, since one of its axes has no values",
    ]
