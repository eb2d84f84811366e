"""Tab, in real shells."""

import os
import subprocess
import sys

import pytest
from support import Terminal, require

import covey

SUITE = """
    axes.cc = ["gcc", "tcc"]
    axes.file = ["it's $odd"]
    axes.late.command = "touch ran; echo stored"
    tasks.exec.run = "true {cc} {file} {late}"
    tasks.other.run = "true"
"""
ID = "exec[cc=tcc,file=it's $odd,late=stored]"
TYPED = {
    "covey unpa\t": "unpause",
    "covey run --max-f\t": "--max-failures",
    "covey run -s cc=t\t": "cc=tcc",
    "covey list --select=cc=gcc,t\t": "--select=cc=gcc,tcc",
    "covey run -s late=s\t": "late=stored",
    "covey run -t ot\t": "other",
    "covey run --on mpi --junit cove\t": "covey.toml",
    "covey report \t": "1",
    "covey diff cc=gcc cc=t\t": "cc=tcc",
    "covey show 'exec[cc=t\t": ID,
    "covey show exec\\[cc=t\t": ID,
}


@pytest.fixture
def after_a_run(project, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(project.folder.parent))
    covey.run(project.suite(SUITE).folder)
    (project / "ran").unlink()
    yield project
    assert not (project / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shell", "first"), [(["bash", "--norc"], ""), (["zsh", "-f"], "bindkey -e; autoload compinit; compinit -u -D;")]
)
def test_what_is_inserted_reads_as_the_word(after_a_run, shell, first):
    require(shell[0])
    with Terminal(shell, columns=200) as terminal:
        last = 'last() { for word; do :; done; echo "<$word>"; }'
        terminal.type(f'{first} eval "$(covey completion {shell[0]})"; {last}; last ready\n'.encode())
        terminal.wait_for(b"<ready>")
        for keys, word in TYPED.items():
            terminal.seen = b""
            terminal.type(f"{keys}\x01last \n".encode())
            terminal.wait_for(b">\r\n")
            assert f"<{word}>".encode() in terminal.seen


@pytest.mark.slow
def test_fish_is_offered_the_same(after_a_run):
    require("fish")
    lines = ("run -s cc=t", "run --select=cc=t", "show exec")
    script = "covey completion fish | source" + "".join(f"; complete -C 'covey {line}'" for line in lines)
    offered = subprocess.check_output(["fish", "-c", script], text=True).splitlines()
    assert offered == ["cc=tcc", "--select=cc=tcc", ID.replace("tcc", "gcc"), ID]


def test_of_very_many_ids_no_more_is_inserted_than_all_share(project):
    covey.run(covey.Suite().axis("n", range(10_000, 12_000)).task("t", run="true {n}", skip="no"))
    asking = {"_COVEY_COMPLETE": "bash_complete", "COVEY_LINE": "covey show 't", "COVEY_WORD": "t"}
    offered = project.covey("--", env=os.environ | asking).out.split()
    assert len(offered) < 1000
    assert (offered[0], offered[-1]) == ("t[n=10000]", "t[n=11999]")
