"""A value stays text, wherever its placeholder stands."""

import os
import shutil
import subprocess

import pytest
from hypothesis import given, settings, strategies as st
from support import require
from support.scripts import NASTY, filled

from covey.model.command import readable_script, shell_argv
from covey.model.errors import InputError

# Each prints the value between < and >.
SCRIPTS = [
    "printf '<%s>' {v}",
    "printf %s '<{v}>'",
    'printf %s "<{v}>"',
    "printf %s \\<{v}\\>",
    "printf %s \"$(printf '<%s>' {v})\"",
    'printf %s "$(printf %s "<{v}>")"',
    "printf %s \"`printf '<%s>' {v}`\"",
    "printf %s \"$(case a in a) printf '<%s>' {v};; esac)\"",
    "printf %s \"$(case a in (b) ;; (a) printf '<'; esac){v}>\"",
    'printf %s "$(echo case >/dev/null)<{v}>"',
    "f() { printf '<%s>' {v}; }; f other",
    "set -- x; printf '<%s>' {v}",
    "IFS=a; x={v}; printf '<%s>' \"$x\"",
    'printf %s "<${unset:-{v}}>"',
    'x=ab{v}; printf %s "<${x#ab}${x#ab{v}}>"',
    "printf '<%s>' ${unset:-{v}}",
    "# it's a {v} \" comment\nprintf '<%s>' {v}",
    ": a#'b'; printf '<%s>' {v}",
    ": $# ${#x}; printf '<%s>' {v}",
    ": $((1 << 2)); printf '<%s>' {v}",
    'x=$(cat <<EOF\n<{v}>\nEOF\n); printf %s "$x"',
    "cat >/dev/null <<-'A' <<B\n\tit's\n\tA\n\"{v}\nB\nprintf '<%s>' {v}",
    "x=$(cat <<EOF\n$(printf '<%s>' {v})\nEOF\n); printf %s \"$x\"",
]


@pytest.mark.parametrize("shell", [["sh"], ["bash", "--posix"], ["busybox", "sh"], ["ksh"]], ids=lambda s: s[0])
@pytest.mark.parametrize("script", SCRIPTS)
def test_every_value_survives_every_quoting(tmp_path, shell, script):
    require(shell[0])
    for value in NASTY:
        output = subprocess.check_output([*shell, *shell_argv(filled(script, value))[1:]], cwd=tmp_path)
        assert output == os.fsencode(f"<{value}>")
    assert not os.listdir(tmp_path)


@settings(max_examples=300)
@given(st.sampled_from(SCRIPTS), st.sampled_from(NASTY) | st.text("ab '\"\\$`(){}#;\n*=-/.", max_size=8))
def test_the_readable_script_does_the_same(script, value):
    assert subprocess.check_output(["sh", "-ec", readable_script(filled(script, value))]) == os.fsencode(f"<{value}>")


@given(st.lists(st.sampled_from([*"'\"`\\$(){}#\n ", "{v}", "$(", "$((", "<<E", "\nE\n", "case ", "esac"]), min_size=1))
def test_any_script_is_parsed_or_refused(pieces):
    try:
        script = filled("".join(pieces), "1")
    except InputError:
        return
    assert len(script.holes) == len(script.texts) - 1


@pytest.mark.parametrize(
    ("script", "words", "output"),
    [
        ("printf '<%s>' {v}", ["a b", "c"], "<a b><c>"),
        ("printf '<%s>' \"{v}\"", ["a b", "c"], "<a b c>"),
        ("printf '<%s>' x {v}", [], "<x>"),
        ("printf %s $((1-{v}))", ["-2"], "3"),
        ("printf %s '{{v}} ${v} {} {print $1} {a,b} {1}'", ["x"], "{v} ${v} {} {print $1} {a,b} {1}"),
        ("printf %s {v} $#", ["x"], "x0"),
    ],
)
def test_lists_and_numbers_are_filled_and_other_braces_stay(script, words, output):
    assert subprocess.check_output(shell_argv(filled(script, *words))).decode() == output


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("cat <<'EOF'\n{v}\nEOF", "quoted here-document"),
        ("cat <<\\EOF\n{v}\nEOF", "quoted here-document"),
        ("cat <<{v}\nx\n", "cannot name the end"),
        ("echo $(({v} + 1))", "must be an integer"),
        ("echo \\{v}", "follows a backslash"),
        ('echo "`echo \\"{v}\\"`"', "backquotes with escaped quotes"),
        ("echo {vv}", r"unknown placeholder \{vv\}; did you mean 'v'"),
    ],
)
def test_unsafe_places_are_refused(script, message):
    with pytest.raises(InputError, match=message):
        filled(script, "a[$(touch pwned)]")


@pytest.mark.slow
def test_file_names_reach_the_command_unchanged(project):
    names = ["a b", "$x", "q'", "é", "a,b]%41", "new\nline", "-n", "[x]*"]
    for name in names:
        project.write(f"in/{name}", name)
    project.suite("""
        axes.f = { glob = "in/*" }
        tasks.argv.run = ["test", "-f", "{f}"]
        tasks.shell = { run = 'test "$(cat {f.abs})" = {f.name}', cwd = "{scratch}" }
    """)
    outcome = project.run()
    assert outcome.status == 0
    assert {task["axes"]["f"] for task in outcome.tasks} == {f"in/{name}" for name in names}
    assert "argv[f=in/a%2Cb%5D%2541]" in outcome.entries
    assert "argv[f=in/new%0Aline]" in outcome.entries
    for id in outcome.entries:
        assert id in project.ids("-k", id)


def test_a_placeholder_gives_a_field_of_its_value(project):
    project.suite("""
        [axes]
        p = ["skipped", "src/a.tar.gz"]
        cc = [{ name = "gcc", cmd = ["gcc", "-O2"], more = { level = 1.50, file = "x/y.c" }, dir = "own" }]
        [tasks.t]
        run = ["printf", "<%s>", "{p.stem}", "{p.name}", "{p.dir}", "{p.abs}", "{p.index}", "{cc}", "{cc.cmd}",
               "={cc.cmd}", "{cc.more.level}", "{cc.more.file.stem}", "{cc.dir}", "{root}"]
    """).run("-s", "p=src/*")
    assert project.stdout("t[cc=gcc,p=src/a.tar.gz]").decode() == (
        f"<a.tar><a.tar.gz><src><{project / 'src/a.tar.gz'}><1><gcc>"
        f"<gcc><-O2><=gcc -O2><1.50><y><own><{project.folder}>"
    )


@pytest.mark.parametrize("shell", ["sh", "bash", "zsh"])
@pytest.mark.slow
def test_the_reproduce_line_does_what_the_task_did(project, shell):
    require(shell)
    project.write("in put", "input")
    project.write("odd\n/file")
    project.suite(r"""
        axes.v = ["plain", "a b'\"$x`\\!", "new\nline\n", "\u001b[1mé"]
        [defaults]
        env = { X = "{v}" }
        stdin = ["missing", "in put"]
        [tasks.script]
        cwd = "{scratch}"
        run = '''
        printf '%s|' {v} "{v}" '{v}' "$X"  # it's
        cat; touch {out}/a ./{slot}; ls {scratch}'''
        [tasks.argv]
        cwd = "odd\n"
        run = ["sh", "-c", 'printf "%s|" "$0" "$X"; ls; cat', "{v}"]
    """)
    for id in project.run("-j1").entries:
        (line,) = [line for line in project.covey("show", id).out.splitlines() if line.startswith("reproduce: ")]
        assert line.isprintable()
        command = [shutil.which(shell), "-c", line.removeprefix("reproduce: ")]
        assert subprocess.check_output(command, cwd="/") == project.stdout(id)
