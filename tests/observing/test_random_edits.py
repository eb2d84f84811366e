"""Random commands on a random tree: after each random edit, a hit has the output that running would give."""

import random
import subprocess

import pytest
from support import require_observation

import covey

pytestmark = pytest.mark.slow

LOOKS = ["cat {}", "ls {}", "test -e {}", "test -x {}", "test -L {}", "readlink {}", "cd {} && pwd -P", "wc -c <{}"]
LOOKS += ["realpath {}", "find {} -type f | sort", "stat -c '%F %a' {}", "echo {}/*", "sh {}"]
EDITS = ["echo : $$ >{}", "rm -r {}", "mkdir -p {}", "chmod u-x,o+x {}", "ln -sfn {} {}", "mv {} {}", "touch {}"]


@pytest.mark.parametrize("seed", [1, 2])
def test_a_hit_is_never_stale(project, seed):
    require_observation()
    rng = random.Random(seed)

    def path(names):
        return "/".join([rng.choice("abc"), *rng.choices(names, k=rng.randint(0, 2))])

    def shell(script):
        return subprocess.run(["sh", "-c", script], cwd="tree/in/here", capture_output=True).stdout

    def edit():
        shell(rng.choice(EDITS).format(path("abc"), path("abc")))

    project.write("tree/in/here/a/a", ":")
    for _ in range(20):
        edit()
    scripts = [f"{rng.choice(LOOKS).format(path(['a', 'b', 'c', '..', '.']))}; echo $?" for _ in range(60)]
    suite = covey.Suite().axis("n", range(len(scripts)))
    for n, script in enumerate(scripts):
        project.write(f"scripts/{n}", script)
    suite.task("t", run=["sh", "../../../scripts/{n}"], cwd="tree/in/here")
    hits = 0
    for _ in range(15):
        for script, result in zip(scripts, covey.run(suite, cache_all=True).results(), strict=True):
            assert not result.cached or result.stdout == shell(script), script
            hits += result.cached
        edit()
        edit()
    assert hits > 400
