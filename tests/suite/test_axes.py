"""Sources, dependent axes, ids and selection."""

import pytest
from hypothesis import given, strategies as st

from covey.model.ids import escape, parse_task_id, split_id, task_id, unescape
from covey.model.matrix import ListAxis, Matrix, ProductSpace, RangeAxis, SumSpace
from covey.model.text import to_text


def values(project, source, *arguments):
    project.suite(f"axes.x = {source}\ntasks.t.run = 'echo {{x}}'")
    return [id[4:-1] for id in project.ids(*arguments)]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "[3.10, 1e-5, 0x10, 1_000, +5, -1, true, 2024-01-02, '0x10 ']",
            "3.10|1e-5|0x10|1_000|+5|-1|true|2024-01-02|0x10 ",
        ),
        ("['{braces}', '']", "{braces}|"),
        ("{ values = [2, 1] }", "2|1"),
        ("{ range = [-1, 2] }", "-1|0|1|2"),
        ("{ range = [1, 0xC], exclude = '?' }", "10|11|12"),
        ("{ glob = 'd/*.c' }", "d/a.c|d/b.c"),
        ("{ glob = 'd/**/*.c', exclude = ['*/b.c'] }", "d/a.c|d/old/c.c"),
        ("{ glob = ['d/**/*.c', 'd/a.*'], exclude = 'd/**/old/*' }", "d/a.c|d/b.c"),
        ("{ lines = 'list' }", "one|two words"),
        ("{ command = 'echo b; echo; echo a; echo noise >&2; sleep 99 &' }", "b|a"),
        ("{ command = ['cat', 'list'] }", "one|two words"),
        ("{ lines = 'tables', json = true }", "a|1.10"),
        ("{ values = [1, 2, 3], default = [3, 1] }", "1|3"),
    ],
)
def test_each_source_gives_its_values(project, source, expected):
    for name in ("d/b.c", "d/a.c", "d/old/c.c"):
        project.write(name)
    project.write("list", "one\ntwo words\n")
    project.write("tables", '{"name": "a", "n": [1]}\n\n{"name": 1.10}\n')
    assert values(project, source) == expected.split("|")


@pytest.mark.parametrize(
    "saved",
    [
        b"\xc3\xa9\r\nb\r\n",
        b"\xef\xbb\xbf\xc3\xa9\nb\n",
        b"\n\xc3\xa9\n\n \nb\n\n",
        b"\xc3\xa9 \n\tb",
        b"\xc3\xa9\rb\r",
    ],
)
def test_a_list_is_read_however_it_was_saved(project, saved):
    project.write("list", saved)
    assert values(project, "{ lines = 'list' }") == ["é", "b"]
    assert project.ids("-a", "x=@-", "--", "true", input=saved) == ["cmd[x=é]", "cmd[x=b]"]


def test_ids_do_not_depend_on_the_locale(project, monkeypatch):
    project.write("é.txt", "ü")
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    assert project.ids("-a", "f=*.txt,@é.txt", "--", "true") == ["cmd[f=é.txt]", "cmd[f=ü]"]


def test_a_suite_saved_on_windows_is_read(project):
    text = "\ufeff[tasks.t]\nrun = '''\ncat <<EOF\né {root}\nEOF\n'''"
    project.write("covey.toml", text.replace("\n", "\r\n"))
    project.run()
    assert project.stdout("t").decode() == f"é {project.folder}\n"


DEPENDENT = """
    [axes]
    mod = { command = "echo {py} >>listed; printf '%s\\\\n' {py.mods}" }
    py = [{ name = "old", mods = ["a"], shards = 1 }, { name = "new", mods = ["a", "b"], shards = 2 }]
    args = { lines = "{mod}.args", optional = true }
    shard = { range = [1, "{py.shards}"] }
    [tasks]
    plain.run = "echo {mod}"
    extra.run = "echo {args} {shard}"
"""


def test_a_dependent_axis_has_its_own_values_for_each_parent(project):
    project.write("b.args", "-x\n")
    assert project.suite(DEPENDENT).ids() == [
        "plain[mod=a,py=old]",
        "plain[mod=a,py=new]",
        "plain[mod=b,py=new]",
        "extra[args=-x,mod=b,py=new,shard=1]",
        "extra[args=-x,mod=b,py=new,shard=2]",
    ]
    assert (project / "listed").read_text() == "old\nnew\n"


def test_sources_are_read_only_for_selected_values(project):
    assert project.suite(DEPENDENT).ids("-s", "py=old") == ["plain[mod=a,py=old]"]
    assert (project / "listed").read_text() == "old\n"


def test_selecting_a_dependent_value_leaves_out_the_parents_that_lack_it(project):
    assert project.suite(DEPENDENT).ids("-s", "mod=b") == ["plain[mod=b,py=new]"]


def test_values_that_never_occur_together_are_refused(project):
    project.suite(DEPENDENT)
    assert "never occur together" in project.refusal("run", "-s", "py=new", "-s", "mod=a", "-t", "extra")


def test_no_process_is_left_when_the_supervisor_of_a_command_is_killed(project):
    project.suite("axes.x.command = 'echo a; kill -9 $PPID; echo b; exec sleep 99'\ntasks.t.run = 'echo {x}'")
    assert project.covey("list").status == 3
    assert not project.processes()


def test_a_value_in_a_glob_is_no_pattern(project):
    project.write("[a]/1")
    project.write("a/2")
    project.suite("axes = { d = ['[a]'], f = { glob = '{d}/*' } }\ntasks.t.run = 'cat {f}'")
    assert project.ids() == ["t[d=[a%5D,f=[a%5D/1]"]


def test_paths_are_relative_to_the_suite(project):
    project.write(
        "sub/covey.toml", "axes.f.glob = '*.in'\ntasks.t = { run = 'cat {f} -', stdin = '{f}', expect = 'out' }"
    )
    project.write("sub/a.in", "x")
    project.write("sub/out", "xx")
    assert project.run("sub").verdicts == project.run("sub/covey.toml").verdicts == {"t[f=a.in]": "pass"}
    assert (project / "sub/.covey/.gitignore").exists()
    assert not (project / ".covey").exists()


SELECTABLE = """
    [axes]
    cc = { values = ["gcc", "tcc", "a,b"], default = ["gcc"] }
    n = { range = [1, 2] }
    [tasks]
    lint.run = "true"
    exec = { run = "echo {cc}", over = ["n"] }
"""


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "lint gcc,1 gcc,2"),
        ("-s cc=all -s n=2", "lint gcc,2 tcc,2 a%2Cb,2"),
        ("-s cc=tcc -s cc=gcc -s n=1 -t exec", "gcc,1 tcc,1"),
        ("-s cc=?cc -s n=1 -t e*", "gcc,1 tcc,1"),
        ("-s cc=a%2Cb -t exec", "a%2Cb,1 a%2Cb,2"),
        ("-s cc=a\\,b -t exec", "a%2Cb,1 a%2Cb,2"),
        ("-t lint,exec -k exec[cc=gcc,n=2] -k l*", "lint gcc,2"),
        ("--shard 1/2", "lint gcc,2"),
        ("--shard 2/2", "gcc,1"),
    ],
)
def test_list_and_run_select_the_same_tasks(project, arguments, expected):
    ids = [id if id == "lint" else "exec[cc={},n={}]".format(*id.split(",")) for id in expected.split()]
    assert project.suite(SELECTABLE).ids(*arguments.split()) == ids
    assert list(project.run(*arguments.split()).entries) == ids


def test_shards_agree_although_a_commands_order_varies(project):
    source = "{ command = 'if mkdir seen; then seq 6; else seq 6 | sort -r; fi' }"
    assert sorted(values(project, source, "--shard", "1/2") + values(project, source, "--shard", "2/2")) == [*"123456"]


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("a,b", "a|b"),
        ("8..10", "8|9|10"),
        ("08..10", "08|09|10"),
        ("*.c", "a.c|b.c"),
        ("@list", "one"),
        ("0,2..3,a*.c,@list", "0|2|3|a.c|one"),
        (r"a\,b,\*,\@x,1\..2,c:\d", r"a%2Cb|*|@x|1..2|c:\d"),
        ("{x},k=v", "{x}|k=v"),
    ],
)
def test_an_axis_on_the_command_line_gives_its_values(project, argument, expected):
    for name in ("a.c", "b.c", "list"):
        project.write(name, "one")
    assert project.ids("-a", f"x={argument}", "--", "true") == [f"cmd[x={value}]" for value in expected.split("|")]


def test_several_words_are_an_argv(project):
    project.run("--", "echo", "$HOME;", "--", "-v")
    assert project.stdout("cmd") == b"$HOME; -- -v\n"


def test_one_word_is_a_script(project):
    project.run("--", "echo a | tr a b")
    assert project.stdout("cmd") == b"b\n"


@given(st.dictionaries(st.sampled_from("abc"), st.binary(max_size=6).map(to_text) | st.text(":,]=[%a")), st.text())
def test_an_id_gives_its_values_and_case_back(given_values, case):
    id = task_id("t", {axis: escape(value) for axis, value in given_values.items()})
    assert {axis: unescape(value) for axis, value in parse_task_id(id)[1].items()} == given_values
    assert split_id(f"{id}::{case}") == (id, case)
    assert split_id(id) == (id, None)


def test_positions_and_ids_agree():
    branches = SumSpace([ProductSpace([ListAxis("a", [str(n)]), RangeAxis("b", 5, n)]) for n in (1, 3)])
    matrix = Matrix(
        {"none": SumSpace([]), "t": ProductSpace([branches, ListAxis("c", ["x", "{y}"])]), "u": ProductSpace([])}
    )
    assert list(matrix.ids()) == [task_id(*matrix.at(position)) for position in matrix.positions()]
    assert len(set(matrix.ids())) == 9
