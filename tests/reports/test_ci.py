"""--baseline, --markdown, GitHub's log, shards by time, `covey merge`, and the files of docs/ci.md."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from collections import Counter

import pytest
from support import REPOSITORY, read_entries, require, require_modules
from support.repositories import Repository

import covey

pytestmark = pytest.mark.slow

FAIL_IF_LISTED = """
    axes.n.lines = "tests"
    tasks.t.run = "if grep -qx {n} failing; then echo 'a.c:3: error: no {n}' >&2; false; fi"
"""
HOSTILE = "::error::one\n  ::add-mask::two\nx ##[error]three\n```\n@someone <img src=x> ````\n"


def change(project, tests, failing):
    project.suite(FAIL_IF_LISTED)
    project.write("tests", "\n".join(tests))
    project.write("failing", "\n".join(failing))


@pytest.fixture
def baseline(project):
    change(project, "abc", failing="c")
    project.covey("run", "--json", "main.jsonl")
    return ["--baseline", "main.jsonl"]


@pytest.mark.parametrize(
    ("tests", "failing", "options", "status"),
    [
        ("abc", "c", [], 0),
        ("abc", "bc", [], 1),
        ("axc", "c", [], 1),
        ("axc", "c", ["--fail-on", "newly-red,added-red"], 0),
        ("axc", "xc", ["--fail-on", "newly-red,added-red"], 1),
        ("cab", "c", ["--fail-on", "newly-red", "--max-failures", "1", "-j1"], 1),
    ],
)
def test_the_exit_status_is_that_of_the_comparison(project, baseline, tests, failing, options, status):
    change(project, tests, failing)
    outcome = project.covey("run", *baseline, *options)
    assert outcome.status == status, outcome
    assert outcome.out.splitlines()[-1].startswith("From main.jsonl to run 2: ")
    assert ("Not counted, by --fail-on: 1 gone" in outcome.out) == (tests == "axc" and bool(options))


def test_a_baseline_is_an_earlier_run_even_if_the_new_one_has_its_name(project, monkeypatch):
    monkeypatch.setenv("COVEY_KEEP_RUNS", "1")
    change(project, "a", failing="")
    project.run("--name", "nightly")
    change(project, "a", failing="a")
    assert project.covey("run", "--name", "nightly", "--baseline", "nightly").status == 1


def test_a_baseline_is_never_overwritten(project, baseline):
    before = (project / "main.jsonl").read_bytes()
    assert "would overwrite main.jsonl" in project.refusal("run", *baseline, "--json", "./main.jsonl")
    assert "would overwrite main.jsonl" in project.refusal("diff", "main.jsonl", "--json=main.jsonl")
    assert (project / "main.jsonl").read_bytes() == before


def test_with_an_empty_baseline_any_red_task_fails(project, baseline):
    project.write("main.jsonl")
    outcome = project.covey("run", *baseline)
    assert (outcome.status, outcome.err) == (1, "warning: the baseline main.jsonl is empty, so any red task fails\n")


def test_a_diff_as_json(project, baseline):
    change(project, "axc", failing="a")
    project.run()
    outcome = project.covey("diff", "--json", "-", "--fail-on", "newly-red")
    *changes, whole = map(json.loads, outcome.out.splitlines())
    assert {row["id"]: row["change"] for row in changes} == {
        "t[n=a]": "newly-red",
        "t[n=b]": "gone",
        "t[n=c]": "fixed",
        "t[n=x]": "added",
    }
    assert (outcome.status, whole["ok"], whole["problems"], whole["ignored"]) == (1, False, ["1 newly red"], ["1 gone"])


def test_the_summary_has_new_failures_first_with_their_diagnosis(project, baseline, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(project.write("summary.md", "earlier\n")))
    change(project, "cba", failing="ac")
    project.covey("run", *baseline, "--markdown", project / "summary.md")
    text = (project / "summary.md").read_text()
    assert text.startswith("earlier\n## covey: worse than the baseline\n")
    new, old = text.split("### Red before too (1)")
    assert "### New failures (1)\n\n**fail** `t[n=a]`: `exit status 1: a.c:3: error: no a`" in new
    assert "t[n=c]" in old


def rendered(text):
    require_modules("markdown_it")
    from markdown_it import MarkdownIt

    return MarkdownIt("commonmark").render(text)


def test_a_tasks_text_stays_code_in_the_summary(project):
    project.write("output", HOSTILE + "error: `<b>` @someone")
    project.covey("run", "-a", "n=`<i>``", "--name", "`<u>", "--markdown", "s.md", "--", "cat output; false")
    page = rendered((project / "s.md").read_text())
    assert "@someone" in page
    assert set(re.findall(r"<(\w+)", page)) == {"h2", "h3", "p", "pre", "code", "strong"}
    assert "@" not in re.sub(r"(?s)<code.*?</code>", "", page)


def test_the_summary_stays_within_its_size_and_counts_what_it_cuts(project):
    def run(prefix, fails):
        rows = []
        for n in range(3000):
            word = "".join(random.Random(n).choices("äöü𝄞", k=250))
            row = {"id": f"t[n={prefix if n % 2 else ''}{word}]", "verdict": "fail" if fails(n) else "pass"}
            rows.append(json.dumps(row | {"reason": word, "attempts": 1, "stderr": f"{word}\n" * 30}) + "\n")
        return covey.merge(project.write("r.jsonl", "".join(rows)))

    before = run("a", lambda n: n % 3 == 0)
    covey.write_markdown(run("b", lambda n: n % 5 < 3), "s.md", baseline=before)
    text = (project / "s.md").read_text()
    assert 30_000 < len(text.encode()) <= 60_000
    new = text.partition("### New failures (")[2].partition("###")[0]
    assert int(new.partition(")")[0].replace(",", "")) == new.count("**fail**") + int(
        re.search(r"- and ([\d,]+) more", new)[1].replace(",", "")
    )


def workflow_commands(text):
    """Returns the lines that GitHub's runner would take for commands."""
    return [line for line in re.split("[\r\n]", text) if line.lstrip().startswith("::") or "##[" in line]


@pytest.mark.parametrize("report", [[], ["-vv"], ["--json", "-"], ["--junit", "-"], ["--markdown", "-"]])
def test_on_github_failures_are_annotations_and_output_is_no_command(project, monkeypatch, report):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    project.write("src/a.c")
    project.write("output", HOSTILE + "src/a.c:7: error: 100%\n")
    outcome = project.covey("run", "-a", "n=x:y", *report, "--", "cat output; false")
    (command,) = workflow_commands(outcome.out + outcome.err)
    assert command.startswith("::error file=src/a.c,line=7,title=fail%3A cmd[n=x%3Ay]::exit status 1")
    assert "100%25%0A" in command
    assert workflow_commands(project.covey("show", "cmd*").out) == []
    if "--json" in report:
        assert json.loads(outcome.out)["stdout"].startswith(HOSTILE)


def test_annotations_stay_within_githubs_limit_and_old_failures_only_warn(project, baseline, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    change(project, "abcdefghijklmn", failing="abcdefghijklmn")
    commands = workflow_commands(project.covey("run", *baseline).out)
    assert Counter(line.split()[0] for line in commands) == {"::error": 10, "::warning": 1}
    assert "::error title=covey::4 more failures; see the log" in commands


def write_timings(project, seconds):
    rows = (json.dumps({"id": id, "verdict": "pass", "seconds": each}) + "\n" for id, each in seconds.items())
    return project.write("timings.jsonl", "".join(rows))


def shards_of(suite, number, timings):
    return [list(covey.list_tasks(suite, shard=(each, number), timings=timings)) for each in range(1, number + 1)]


@pytest.mark.parametrize("seed", range(20))
def test_timed_shards_have_every_task_with_its_build_and_are_balanced(project, seed):
    rng = random.Random(seed)
    suite = covey.Suite().axis("cc", range(rng.randint(1, 5))).axis("n", range(40))
    suite.task("build", run="echo {cc} >{out}/a").task("t", run="cat {needs.build}/a {n}").task("lint", run="echo {n}")
    seconds = {id: 20 if id.startswith("build") else rng.lognormvariate(1, 1) for id in covey.list_tasks(suite)}
    number = rng.randint(2, 6)
    known = {id: each for id, each in seconds.items() if seed % 2 or rng.random() < 0.9}
    shards = shards_of(suite, number, write_timings(project, known))
    uses = Counter(id for shard in shards for id in shard)
    assert uses.keys() == seconds.keys()
    assert all(count == 1 for id, count in uses.items() if not id.startswith("build"))
    assert all(f"build[{id[2:].partition(',')[0]}]" in shard for shard in shards for id in shard if id[0] == "t")
    builds = [id for id in uses if id.startswith("build")]
    assert sum(map(uses.get, builds)) <= len(builds) + number
    if seed % 2:
        longest = max(sum(map(seconds.get, shard)) for shard in shards)
        assert longest <= 1.1 * max(sum(seconds.values()) / number, *seconds.values()) + 20


def test_each_build_gets_its_own_shard_whatever_the_hash_seed(project, monkeypatch):
    project.suite("""
        axes = { cc = ["gcc", "clang"], n.range = [1, 9] }
        tasks.build.run = "echo {cc} >{out}/a"
        tasks.t.run = "cat {needs.build}/a; echo {n}"
        tasks.all.needs = "t"
    """)
    write_timings(project, {id: 30 if "build" in id else 1 for id in project.ids()})
    listings = []
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        listings.append(project.ids("-t", "all", "--shard", "1/2", "--timings", "timings.jsonl"))
    assert listings[0] == listings[1]
    assert len(listings[0]) == 10
    assert len({"gcc" in id for id in listings[0]}) == 1


def run_shards(project, number, *options):
    for each in range(1, number + 1):
        project.covey("run", "--shard", f"{each}/{number}", "--json", f"s{each}.jsonl", "--state", f"s{each}", *options)
    return [f"s{each}.jsonl" for each in range(1, number + 1)]


def test_a_runners_tests_are_divided_by_time_and_merged(project):
    project.write("test_a.py", "import pytest\n@pytest.mark.parametrize('n', range(20))\ndef test(n): assert n != 7")
    project.suite(f'tasks.t.tests = {{ pytest = "test_a.py", program = ["{sys.executable}", "-m", "pytest"] }}')
    whole = project.run()
    write_timings(project, {id: 19 if id.endswith("5B3%5D") else 1 for id in whole.entries})
    files = run_shards(project, 2, "--timings", "timings.jsonl")
    assert sorted(len(read_entries(file)) - 1 for file in files) == [1, 19]
    merged = project.covey("merge", *files, "--json", "all.jsonl")
    assert "19 pass, 1 fail; 20 tasks" in merged.out
    assert {id: row["test"] for id, row in read_entries("all.jsonl").items()} == {
        id: row["test"] for id, row in whole.entries.items()
    }
    assert "assert 7 != 7" in project.covey("show", "test_a.py::test[7]").out
    assert [task["test"] for task in project.run("--failed").tasks] == [None, "test_a.py::test[7]"]
    project.write("test_a.py", "def test(): pass")
    project.covey("run", "--shard", "1/2", "--timings", "timings.jsonl", "--json", files[0])
    assert "have found different tests in t" in project.covey("merge", *files).out


def test_an_empty_shard_passes_and_writes_its_reports(project):
    project.suite('tasks.t.run = "true"')
    outcome = project.covey("run", "--shard", "2/2", "--junit", "r.xml", "--html", "r.html", "--markdown", "r.md")
    assert (outcome.status, outcome.out.splitlines()[-1]) == (
        0,
        "This shard is empty, since the others have all the tasks.",
    )
    assert 'tests="0"' in (project / "r.xml").read_text()
    assert covey.merge(*run_shards(project, 2)).ok


def test_a_merged_run_reports_as_the_whole_run_does(project):
    shutil.copy(REPOSITORY / "tests/stores/covey.toml", ".")
    with open("covey.toml", "a") as file:
        file.write('apart = { run = "echo why; false", quarantine = true }\n')
    whole = project.run("-j1")
    files = run_shards(project, 3, "-j1")
    outcome = project.covey(
        "merge", *files, "--json", "all.jsonl", "--junit", "r.xml", "--html", "r.html", "--trace", "t"
    )
    assert outcome.status == 1
    keys = ("verdict", "reason", "axes", "attempts", "failure", "signal", "cases", "metrics", "stdout", "diff", "notes")
    merged = read_entries("all.jsonl")
    assert {id: [*map(row.get, keys)] for id, row in merged.items()} == {
        id: [*map(row.get, keys)] for id, row in whole.entries.items()
    }
    assert (covey.diff().ok, covey.diff().before) == (True, "run 1")
    assert "+other" in project.covey("show", "differs").out
    assert "reproduce: " in project.covey("show", "crashes").out
    assert covey.flaky().rows[0].attempts == 4
    assert "was merged from shards" in project.refusal("run", "--resume")


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        ("rm s2.jsonl", "shard 2 of 3 is missing"),
        (": >s2.jsonl", "shard 2 of 3 is missing"),
        ("sed -i.old '$d' s2.jsonl", "has only 1 of its 2 tasks in shard 2"),
        ("echo g >>tests; covey run --shard 3/3 --json s3.jsonl", "made from different tasks or --timings"),
    ],
)
def test_a_merge_that_may_lack_tasks_is_red_under_any_gate(project, harm, words):
    change(project, "abcdef", failing="")
    files = run_shards(project, 3)
    covey.write_json(covey.merge(*files), "main.jsonl")
    subprocess.run(harm.replace("covey", f"{sys.executable} -m covey"), shell=True)
    files = list(filter(os.path.exists, files))
    outcome = project.covey("merge", *files, "--json", "all.jsonl", "--junit", "r.xml")
    assert outcome.status == 1
    assert words in outcome.out
    assert 'errors="1"' in (project / "r.xml").read_text()
    assert not covey.diff("main.jsonl", "all.jsonl", fail_on="newly-red").ok
    assert not covey.diff("main.jsonl", fail_on="newly-red").ok
    assert "is incomplete" in project.refusal("run", "--failed")
    assert covey.diff("all.jsonl", "main.jsonl", fail_on=["newly-red", "added-red"]).ok


def test_files_that_are_not_one_runs_shards_are_refused(project):
    repository = Repository(project)
    change(project, "ab", failing="")
    repository.commit()
    run_shards(project, 2)
    shutil.copy("s1.jsonl", "again.jsonl")
    assert "more than one run" in project.refusal("merge", "s1.jsonl", "again.jsonl")
    repository.commit()
    project.covey("run", "--shard", "2/2", "--json", "later.jsonl")
    assert "different commits" in project.refusal("merge", "s1.jsonl", "later.jsonl")
    project.covey("run", "--shard", "2/3", "--json", "later.jsonl")
    assert "not the shards of one run" in project.refusal("merge", "s1.jsonl", "later.jsonl")


def test_shards_run_on_a_server_and_are_merged_there(project, server):
    project.suite('axes.n.range = [1, 5]\ntasks.t.run = "echo said {n}; test {n} != 2"')
    owner = server.connect()
    owner.run(name="whole")
    for shard in (1, 2):
        covey.write_json(owner.run(shard=(shard, 2), timings="whole"), f"s{shard}.jsonl")
    merged = owner.merge("s1.jsonl", "s2.jsonl", name="whole")
    assert (merged.state, merged.counts) == ("finished", {"pass": 4, "fail": 1})
    assert merged.result("t[n=2]").stdout == b"said 2\n"
    assert (owner.diff().before, owner.history("t[n=2]").entries[-1].run) == ("run 1", merged.number)
    assert server.http().get(f"/runs/{merged.number}/task", params={"id": "t[n=2]"}).status_code in (200, 303)
    assert owner.merge("s1.jsonl").stop_reason == "shard 2 of 2 is missing"


def ci_file(name):
    require_modules("yaml")
    text = (REPOSITORY / "docs/ci.md").read_text()
    return re.search(rf"(?s)```yaml\n(# {re.escape(name)}\n.*?)```", text)[1]


def github_jobs(is_request):
    """Yields the variables and the commands of each job."""
    import yaml

    event = "pull_request" if is_request else "push"
    for job in yaml.safe_load(ci_file(".github/workflows/tests.yml"))["jobs"].values():
        for shard in job.get("strategy", {}).get("matrix", {}).get("shard", [0]):
            variables = dict.fromkeys(job.get("env", ()), str(shard))
            variables |= {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": os.path.abspath("summary.md")}
            yield variables, [step["run"] for step in job["steps"] if "run" in step and event in step.get("if", event)]


def gitlab_jobs(is_request):
    import yaml

    jobs = yaml.safe_load(ci_file(".gitlab-ci.yml"))
    for job in map(jobs.get, ("baseline", "shard", "merge-request" if is_request else "main")):
        for shard in range(1, job.get("parallel", 1) + 1):
            yield {"CI_NODE_INDEX": str(shard), "CI_NODE_TOTAL": str(job.get("parallel"))}, job["script"]


@pytest.mark.parametrize("jobs", [github_jobs, gitlab_jobs])
def test_the_commands_of_the_manuals_files_gate_a_change(project, jobs):
    def pipeline(tests, failing, is_request):
        change(project, tests, failing)
        project.write("summary.md")
        for variables, commands in jobs(is_request):
            shutil.rmtree(".covey", ignore_errors=True)
            path = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
            for command in (each for each in commands if not each.startswith("pip ")):
                if status := subprocess.run(["bash", "-ec", command], env=os.environ | path | variables).returncode:
                    assert "merge" in command
                    return status
        return 0

    assert pipeline("abc", "", is_request=True) == 0
    assert pipeline("abcde", "c", is_request=False) == 1
    assert pipeline("abcdx", "c", is_request=True) == 0
    assert pipeline("abcde", "ac", is_request=True) == 1
    assert "### New failures (1)" in (project / "summary.md").read_text()


def test_actionlint_accepts_the_manuals_workflow():
    require("actionlint")
    text = ci_file(".github/workflows/tests.yml")
    for given, status in ((text, 0), (text.replace("matrix.shard", "matrix.other"), 1)):
        done = subprocess.run(["actionlint", "-"], input=given, capture_output=True, text=True)
        assert done.returncode == status, done.stdout
