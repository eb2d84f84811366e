"""Scripts that could hide a failure: the warnings about them, `pipefail`, and empty commands."""

import subprocess

import pytest
from hypothesis import given, settings, strategies as st
from support import REPOSITORY, require

from covey.model.command import shell_argv
from covey.suite.place import Place
from covey.suite.template import PlaceholderScope

pytestmark = pytest.mark.slow


def parsed(script):
    return PlaceholderScope(["v"]).runnable(script, Place())


@pytest.mark.parametrize(
    ("script", "traps"),
    [
        ("./a | tee log", ["pipeline 1"]),
        ("true\nx=$(./a | sort)", ["pipeline 2"]),
        ("./a |\n  sort || exit 1", ["pipeline 1"]),
        ("cc a.c && ./a.out\nrm a.out", ["and 1"]),
        ("for f in *; do cc $f && ./a.out; done", ["and 1"]),
        ("if true; then cc && ./a; fi\nrm a", ["and 1"]),
        ("{ cc && ./a; }\nrm a", ["and 1"]),
        ("f() { cc && ./a; rm a; }\nf", ["and 1"]),
        ("true\n! grep x {v}\ntrue", ["not 2"]),
        ("cat <<E\na | b\nE\na && b; ! c; d | e", ["and 4", "not 4", "pipeline 4"]),
        (["bash", "-ec", "./a | tee log"], ["pipeline in an argv 1"]),
        (["bash", "-o", "pipefail", "-c", "./a | tee log"], []),
        ("cc a.c && ./a.out\n# the end\n", []),
        ("true\n! grep x log", []),
        ("echo {v} | ./a", []),
        ("(cd a && make)\nf() { a && b; }\nf", []),
        ("a && b || exit 1\n! c || exit 1\nd && exit 1\ne | f || true\ng", []),
        ("if a && b | c; then d; fi\nwhile ! e; do f; done\ng", []),
        ("a && b\ntest $? = 3", []),
        ("set -o pipefail\na | b", []),
        ("echo 'a | b' \"c && d\" \\| $((1 | 2)) >| f # a | b\ncase x in a|b) c;; esac\nd 2>&1", []),
        ("[[ a && b ]]\n((1 | 2))\ntrue", []),
    ],
)
def test_traps_are_found_and_safe_forms_are_not(script, traps):
    assert [f"{trap.kind} {trap.line}" for trap in parsed(script).traps] == traps


TWO_TRAPS = 'axes.n = [1, 2, 3]\n[tasks.t]\nrun = """\ntrue\nfalse {n} | cat\nfalse && true\ntrue\n"""\n'


def test_a_run_warns_once_with_the_line_and_the_fix(project):
    outcome = project.suite(TWO_TRAPS).run("-q")
    assert outcome.status == 0
    assert outcome.out.count("warning:") == 2
    assert "covey.toml:3: tasks.t.run: line 2 of the script, `false {n} | cat`, passes although" in outcome.out


def test_pipefail_false_ends_the_warnings(project):
    assert "warning:" not in project.suite(TWO_TRAPS + "pipefail = false").run().out


def test_pipefail_true_fails_the_pipeline_and_leaves_the_other_warning(project):
    outcome = project.suite(TWO_TRAPS + "pipefail = true").run()
    assert {*outcome.verdicts.values()} == {"fail"}
    assert outcome.out.count("warning:") == 1


def test_show_has_the_script_without_what_pipefail_adds(project):
    project.suite(TWO_TRAPS + "pipefail = true").run()
    assert "_covey_pipe" not in project.covey("show", "t[n=1]").out.partition("reproduce:")[0]


def test_children_get_one_warning_between_them(project):
    project.write("lines", "".join(f'{{"name": "c{n}", "run": "false | cat"}}\n' for n in range(3)))
    assert project.run("--", "cat lines >{children}").out.count("warning:") == 1


SHELLS = ["dash", "bash --posix", "busybox sh", "mksh"]


def with_pipefail(shell, script):
    require(shell.split()[0])
    argv = shell_argv(parsed(script).fill(lambda _: [b"a | b"], pipefail=True)[1])
    done = subprocess.run([*shell.split(), *argv[1:]], capture_output=True, text=True, cwd="/", timeout=60)
    return done.returncode, done.stdout


@pytest.mark.parametrize("shell", SHELLS)
def test_pipefail_counts_each_stage_but_not_sigpipe(shell):
    expected = {
        "sh -c 'kill -SEGV $$' | cat; echo on": (139, ""),
        "(exit 3) | (exit 4) | cat": (4, ""),
        "yes | head -n 1 | cat": (0, "y\n"),
        "true | (exit 141)": (141, ""),
        "{ false; echo on; } | cat": (1, ""),
        "exec false | cat": (1, ""),
        "cat <<E | tr a c # why\n{v}\nE\necho on": (0, "c | b\non\n"),
        "x=$(false | cat); echo on": (1, ""),
        'echo "`echo {v} | cat`"': (0, "a | b\n"),
        "! false | cat; if false | cat; then echo wrong; fi": (0, ""),
        "(exit 5) || echo $? | cat": (0, "5\n"),
        "exec 9>&1 8>&1; echo a >&9 | cat; echo b | cat >&8": (0, "a\nb\n"),
        "f() { echo $1 | { false | cat; }; }; f a | cat": (1, ""),
        "((false) | (cat) )": (1, ""),
        "IFS=:; set -u; echo a |\n\n  case x in x) cat;; esac | while read a; do echo $a; done": (0, "a\n"),
    }
    assert {script: with_pipefail(shell, script) for script in expected} == expected


def _compound(inner):
    forms = [
        "{0} | {1}",
        "{0} && {1}",
        "{0} || {1}",
        "( {0} )",
        "{{ {0}; {1}; }}",
        "if {0}; then {1}; fi",
        "x=$( {0} )",
    ]
    forms += ["for i in 1 2; do {0}; done", "case a in a) {0};; esac"]
    return st.builds(str.format, st.sampled_from(forms), inner, inner)


@settings(max_examples=150)
@given(st.recursive(st.sampled_from(["true", "false", "cat </dev/null", "sh -c 'exit 3'"]), _compound, max_leaves=6))
def test_pipefail_gives_the_status_that_the_option_of_bash_does(script):
    require("bash")
    assert (
        with_pipefail("bash --posix", script)[0]
        == subprocess.run(["bash", "--posix", "-eo", "pipefail", "-c", script]).returncode
    )


@given(
    st.lists(st.sampled_from([*"|&;()!{}\n'\"`$#\\< a", "if ", "then ", "fi", "case ", " in ", "esac", "for ", "do "]))
)
def test_any_text_can_be_read_as_a_script(pieces):
    assert all(trap.message([]) for trap in parsed("a " + "".join(pieces).replace("{a", "")).traps)


@pytest.mark.parametrize(
    "run",
    [
        '"{c.cmd}"',
        '"A=1 exec {c.cmd} >log # why"',
        '"{c.cmd} && {c.cmd}"',
        '"# later"',
        '["env", "{c.cmd}"]',
        '["sh", "-c", " {c.cmd}"]',
    ],
)
def test_an_empty_command_is_refused(project, run):
    project.suite(f'axes.c = [{{ name = "a", cmd = ["true"] }}, {{ name = "b", cmd = [] }}]\ntasks.t.run = {run}')
    assert "the command is empty" in project.refusal("run")


def test_a_command_that_is_an_unset_variable_is_an_error(project):
    assert project.task("run = '$NOT_SET'").only["verdict"] == "error"


def test_an_unset_variable_before_a_set_one_is_no_error(project):
    assert project.task("run = '$NOT_SET $SET'\nenv.SET = 'true'").only["verdict"] == "pass"


EMPTY_LIST = 'axes.c = [{ name = "a", cmd = [] }]\n'


def test_an_empty_line_gets_a_warning(project):
    outcome = project.suite(EMPTY_LIST + 'tasks.t.run = "true; {c.cmd}"').run()
    assert "`true; {c.cmd}`, runs nothing for some values" in outcome.out


def test_an_empty_prefix_gets_no_warning(project):
    assert "warning" not in project.suite(EMPTY_LIST + 'tasks.t.run = "{c.cmd} true"').run().out


def test_the_examples_and_the_starter_have_no_trap(project):
    project.covey("init")
    for suite in [project / "covey.toml", *REPOSITORY.glob("examples/*/covey.toml")]:
        assert "of the script" not in project.covey("list", suite).err


PIPED_AXIS = "tasks.t.run = 'true {n}'\n[axes.n]\ncommand = '{ echo 1; false; } | sort'\n"


def test_a_trap_in_the_command_of_an_axis_gets_a_warning(project):
    assert "axes.n.command: line 1 of the script" in project.suite(PIPED_AXIS).run().out


def test_the_command_of_an_axis_has_pipefail_too(project):
    assert "failed with exit status 1" in project.suite(PIPED_AXIS + "pipefail = true").refusal("run")


def test_a_trace_shows_the_script_and_nothing_of_pipefails(project):
    project.task("run = 'set -x; echo a | false | cat'\npipefail = true")
    trace = project.covey("show", "t", "--stderr").out
    assert "cat" in trace
    assert "_covey" not in trace
