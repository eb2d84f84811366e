"""The HTML report, in a real Chromium. It must say what the terminal says."""

import json
import re
import sys

import pytest
from playwright.sync_api import expect
from support import require_observation
from support.browser import PHONE, cells, check_usable, labels, open_tab
from support.repositories import Repository

import covey

pytestmark = pytest.mark.slow


def visit(page, project, view=""):
    page.goto("about:blank")
    page.goto((project / "r.html").as_uri() + (view and f"#{view}"))


def report(page, project, *arguments, view=""):
    assert project.covey("report", "--html", "r.html", *arguments).status in (0, 1)
    visit(page, project, view)


def check_changes_as_in_diff(page, project):
    """Compares the page's changes with those of `covey diff`, and returns their ids by section."""
    report(page, project)
    totals = project.covey("diff").out.splitlines()[-1].partition(": ")[2]
    expect(page.locator("#totals")).to_have_text(totals)
    sections = {}
    for row in map(json.loads, project.covey("diff", "--json", "-").out.splitlines()[:-1]):
        sections.setdefault(row["change"].replace("-", " "), []).append(row["id"])
    assert page.locator("#changes .chip").all_inner_texts() == [
        f"{len(ids)} {title}" for title, ids in sections.items()
    ]
    for title, ids in sections.items():
        page.locator("#changes .chip", has_text=title).click()
        expect(labels(page)).to_have_text(ids)
        page.go_back()
    return sections


@pytest.fixture
def second_run(project, page):
    """Opens the report of a run in which one task is fixed and one is newly red."""
    project.write("expected", "fine\n")
    project.suite("""
        axes = { cc = ["gcc", "tcc"], n = [1, 2, 10], seed = [1] }
        [tasks.t]
        run = "echo loss {n}.{cc.index}{seed} >{metrics}; cat says-{cc}{n} 2>/dev/null || echo fine"
        expect = "expected"
    """)
    project.write("says-gcc1", "bad\n")
    project.run()
    (project / "says-gcc1").rename("says-tcc2")
    project.run("--html", "r.html")
    visit(page, project)


def test_the_page_opens_on_what_is_newly_red_and_leads_to_its_diff(page, second_run):
    expect(page).to_have_title("Run 2 failed")
    assert cells(page, "#grid") == [["", "gcc", "tcc"], ["1", "✓", "✓"], ["2", "✓", "✗"], ["10", "✓", "✓"]]
    expect(page.locator("#list .row").first).to_contain_text("newly red, was pass")
    labels(page).first.click()
    expect(page.locator("[data-title=diff] pre")).to_contain_text("-fine\n+bad")


def test_the_address_holds_the_view(page, second_run):
    page.get_by_label("rows").select_option("cc")
    page.get_by_label("columns").select_option("(none)")
    assert cells(page, "#grid")[1:] == [["gcc", "✓ 3"], ["tcc", "✗ 1/3"]]
    page.click("#grid a >> nth=1")
    passes = page.locator("#counts").get_by_role("button", name="5 pass")
    passes.press("Enter")
    expect(passes).to_be_focused()
    page.locator("#search").press_sequentially("n=1")
    expected = ["t[cc=tcc,n=1,seed=1]", "t[cc=tcc,n=10,seed=1]"]
    expect(labels(page)).to_have_text(expected)
    page.reload()
    expect(labels(page)).to_have_text(expected)
    page.locator("#list a >> nth=1").press("Enter")
    expect(page.locator("#entry h2")).to_be_focused()
    page.go_back()
    expect(page.locator("#list a >> nth=1")).to_be_focused()
    page.go_back()
    expect(page.locator("#search")).to_have_value("")
    expect(passes).to_have_attribute("aria-pressed", "true")


def test_every_part_is_usable(page, second_run):
    for tab in ("Results", "Metrics", "Flaky", "Timeline"):
        open_tab(page, tab)
        check_usable(page)
    page.fill("#search", "differs")
    check_usable(page)
    labels(page).click()
    check_usable(page)


def test_changes_of_cases_and_marks_are_those_of_diff(project, page):
    suite = (
        'tasks.t = { run = "cat tap", results.format = "tap", rules = [{ when.listed = "known", xfail = "known" }] }'
    )
    project.write("known", "")
    project.write("tap", "1..3\nok a\nnot ok b\nok c")
    project.suite(suite).run()
    project.write("tap", "1..3\nnot ok a\nok b\nok c")
    project.run()
    assert check_changes_as_in_diff(page, project) == {"newly red": ["t::a"], "fixed": ["t::b"]}
    project.write("known", project.covey("report", "--known").out)
    project.run()
    assert check_changes_as_in_diff(page, project) == {"newly xfail": ["t::a"]}


def test_a_parent_that_fails_itself_is_not_both_newly_red_and_red_for_long(project, page):
    project.write("lines", '{"name": "c", "run": "false"}')
    project.suite('tasks.t.run = "cat lines >{children}"').run()
    (project / "lines").unlink()
    project.run()
    report(page, project)
    expect(page.locator("#list .row").first).to_contain_text("was pass; it or a child has been red since run 1")


def test_other_changes_are_those_of_diff(project, page):
    project.suite("""
        tasks.hangs = { run = "sleep 99", timeout = 0.1 }
        tasks.quick.run = "true"
        tasks.dropped.run = "true"
        tasks.blocked = { run = "true", needs = "hangs" }
    """).run()
    before = covey.open_run().result("quick").seconds
    project.suite(f"""
        tasks.hangs.run = "false"
        tasks.quick.run = "sleep {0.6 + 2 * before}"
        tasks.blocked.run = "false"
    """).run()
    expected = {
        "newly red": ["blocked"],
        "gone": ["dropped"],
        "red in another way": ["hangs"],
        "much slower": ["quick"],
    }
    assert check_changes_as_in_diff(page, project) == expected


def test_with_a_baseline_the_changes_are_from_that(project, page):
    project.suite('tasks.t.run = "true"').covey("run", "--json", "main.jsonl")
    for _ in "12":
        project.suite('tasks.t.run = "false"').run()
    report(page, project, "--baseline", "main.jsonl")
    expect(page.locator("#changes")).to_contain_text("Changes from main.jsonl1 newly red")


def test_history_flakiness_and_the_commit_are_those_of_the_terminal(project, page):
    repository = Repository(project)
    project.suite("""
        tasks.t.run = "echo ms $(cat ms) >{metrics}; test ! -e broken"
        tasks.unsteady = { run = "test -e ../tried || { touch ../tried; echo at first >&2; false; }", retries = 1 }
    """)
    commits = []
    for files in [{"ms": "100"}, {"x": "1"}, {"x": "2"}, {"ms": "150"}, {"x": "3"}, {"broken": ""}, {"x": "4"}]:
        commits.append(repository.commit(files))
        project.run()
    report(page, project)
    expect(page.locator("#list .marks")).to_have_text(
        f"red since run 6 at {commits[5][:10]}, last passed at {commits[4][:10]}"
    )
    labels(page).first.click()
    *rows, step, conclusion = project.covey("history", "t", "--metric", "ms").out.splitlines()[1:]
    strip = page.locator(".strip .cell").evaluate_all("marks => marks.map(mark => mark.title.split(',')[0])")
    assert strip == [f"run {row.split()[0]}: {re.search('pass|fail', row)[0]}" for row in rows]
    expect(page.locator("#conclusion")).to_have_text(conclusion)
    expect(page.locator("#history .curve").first).to_contain_text(step)
    check_usable(page)
    open_tab(page, "Flaky")
    _, row, conclusion = project.covey("flaky").out.splitlines()
    assert " ".join(cells(page, "#flaky table")[1]).split() == row.split()
    expect(page.locator("#flaky")).to_contain_text(conclusion)
    report(page, project, "1", view="id=unsteady")
    expect(page.locator(".section")).to_contain_text("at first")
    expect(page.locator(".strip .cell")).to_have_count(1)


def test_causes_and_the_axes_that_explain_them_are_those_of_the_terminal(project, page):
    command = "test {cc} = gcc || (echo error: no {n}.o >&2; exit 3); test {n}{m} != 11"
    outcome = project.covey(
        "run", "--html", "r.html", "-a", "n=1..5", "-a", "m=1..3", "-a", "cc=gcc,tcc", "--", command
    )
    visit(page, project)
    expect(page.locator("#facts")).to_contain_text("echo error: no")
    assert page.locator(".explanation").all_inner_texts() == re.findall(r".*: all 15 have cc=tcc.*", outcome.out) != []
    causes = re.findall(r"^(\d+ fail)(?:, such as)?: (.*)$", outcome.out, re.MULTILINE)
    assert [tuple(text.split("\n")) for text in page.locator("#causes .row").all_inner_texts()] == causes
    assert cells(page, "#grid")[0] == ["", "gcc", "tcc"]
    page.locator("#causes a").first.click()
    expect(page.locator("#found")).to_have_text("15 tasks")


def test_a_task_says_why_it_missed_the_cache(project, page):
    require_observation()
    for text in "12":
        project.write("data", text)
        outcome = project.suite('tasks.t.run = "cat data"').run("--cache")
    report(page, project)
    expect(page.locator("#facts")).to_contain_text("1 task ·")
    assert "data changed" in outcome.out
    expect(page.locator("#notes")).to_contain_text("cache: 0 reused, 1 ran\n  1 missed: data changed")
    labels(page).click()
    expect(page.locator("[data-fact=cache]")).to_contain_text("data changed")


def best_line(project, *options):
    return project.covey("report", "--metric", "loss", *options).out.splitlines()[-1]


def test_the_best_point_is_that_of_report(project, page):
    project.suite("""
        axes = { x = [10, 2, 1], line.range = [1, 30], seed = [1, 2] }
        [tasks.t]
        run = "echo loss $((1204400 + 13 * {x} - {line} + {seed})) >{metrics}"
        rules = [{ when = { x = 1, line = 30 }, run = "echo loss 0 >{metrics}; false", xfail = "it diverges" }]
    """).run()
    report(page, project, view="tab=metrics&x=x&lines=line")
    expect(page.locator("#best")).to_have_text(best_line(project, "--by", "line,x"))
    expect(page.locator("#best")).to_contain_text("line=29, x=1 with mean loss 1204385.5")
    expect(page.locator("#best-task a")).to_have_text(best_line(project))
    expect(page.locator("#not-drawn")).to_contain_text(re.compile("6 more lines.*2 tasks.*1 point"))
    expect(page.locator(".pointed")).to_contain_text("A point is a mean")
    assert "line=29" in page.locator(".legend").inner_text()
    ring = page.locator(".ring").bounding_box()
    page.mouse.click(ring["x"] + ring["width"] / 2, ring["y"] + ring["height"] / 2)
    expect(page.locator("#entry h2 code")).to_have_text("t[line=29,seed=1,x=1]")
    page.go_back()
    page.get_by_label("best is").select_option("highest")
    page.get_by_label("a line for each").select_option("(none)")
    expect(page.locator("#best")).to_have_text(best_line(project, "--by", "x", "--maximize"))
    table = project.covey("report", "--metric", "loss", "--by", "x").out.splitlines()[1:4]
    assert [[row[0].split()[0], row[2]] for row in cells(page, "#metrics table")[1:]] == [
        [f"x={row.split()[0]}", row.split()[1]] for row in table
    ]


RECORD_CANVAS_TEXTS = """
    window.drawn = [];
    const fillText = CanvasRenderingContext2D.prototype.fillText;
    CanvasRenderingContext2D.prototype.fillText = function (text, ...rest) { drawn.push(text); fillText.call(this, text, ...rest); };
"""


def test_a_plot_tells_close_values_apart_and_drops_no_point(project, page):
    page.add_init_script(RECORD_CANVAS_TEXTS)
    project.run("-a", "x=1..12", "--", "echo loss $((1204297 + 13 * {x})) >{metrics}")
    report(page, project, view="tab=metrics")
    page.wait_for_selector(".ring")
    drawn = set(page.evaluate("drawn"))
    assert drawn > {*map(str, range(1, 13)), "1,204,400"}
    assert sum(text.startswith("1,204,") for text in drawn) > 2
    project.run("-a", "x=1..600", "--", "echo loss $((({x} - 302) * ({x} - 302))) >{metrics}")
    report(page, project, view="tab=metrics")
    expect(page.locator(".plot")).to_contain_text("All 600 values are drawn")
    expect(page.locator("#best")).to_have_text(best_line(project))
    page.wait_for_selector(".ring")


def test_a_comparison_is_that_of_compare(project, page):
    project.suite("""
        axes = { opt = ["O2", "O3"], k = [1, 2] }
        tasks.t.run = "echo ms $((100 + 20 * {opt.index} * {k.index})).$(($$ % 97)) >{metrics}"
    """).run("--repeat", "8")
    report(page, project, view="tab=compare")
    page.get_by_label("compare").select_option("ms: opt=O2 to opt=O3")
    for best, outcome in (("lowest", "worse"), ("highest", "better")):
        page.get_by_label("best is").select_option(best)
        _, *words = page.locator(".command code").inner_text().split()
        _, *rows, conclusion = project.covey(*words).out.splitlines()
        assert sorted(" ".join(row).split() for row in cells(page, "#comparisons table")[1:]) == sorted(
            map(str.split, rows)
        )
        expect(page.locator("#comparisons .lines")).to_have_text(conclusion)
        expect(page.locator("#comparisons .badge").first).to_have_text(outcome)
    check_usable(page)


def test_search_finds_cases_messages_and_escaped_values(project, page):
    trace = "\n".join(f"frame {n}" for n in range(42))
    cases = "".join(
        f'<testcase name="c{n}"><failure message="got {n}!">{trace}</failure></testcase>' for n in range(80)
    )
    project.write("red.xml", f"<testsuite>{cases}</testsuite>")
    project.suite("""
        axes.flags = ["-Wl,-O1", "-g"]
        tasks.red = { run = "cp red.xml {scratch}/r.xml", results = { format = "junit", file = "{scratch}/r.xml" } }
        tasks.green = { run = "echo 1..1; echo ok fine; : {flags}", results.format = "tap" }
    """).run()
    report(page, project)
    for text in ("c77", "red::c77", "GOT 77!"):
        page.fill("#search", text)
        expect(labels(page)).to_have_text(["red::c77"])
    labels(page).click()
    expect(page.locator("#entry pre")).to_contain_text(trace)
    page.get_by_role("link", name="red", exact=True).click()
    expect(page.locator(".left-out")).to_have_text("Of the 80 cases that did not pass, 20 are open here.")
    expect(page.locator("#within")).to_contain_text("1–50 of 80")
    page.fill("#search", "-Wl,-O1")
    expect(labels(page)).to_have_text(["green[flags=-Wl,-O1]", "green[flags=-Wl,-O1]::fine"])
    labels(page).first.click()
    expect(labels(page, "#within")).to_have_text(["green[flags=-Wl,-O1]::fine"])


def test_the_grid_counts_all_red_and_fits_a_phone(project, page):
    paths = [f"tests/integration/codegen/test_structs_{name}.c" for name in ("by_value", "packed", "nested")]
    project.suite(f"""
        axes = {{ file = {json.dumps(paths)}, target.range = [1, 12], n.range = [1, 6] }}
        [tasks.t]
        run = "test {{target}} != 12; : {{file}} {{n}}"
        rules = [{{ when = {{ target = 12, n = 1 }}, run = "sleep 99", timeout = 0.1 }}]
    """).run()
    page.set_viewport_size(PHONE)
    report(page, project, view="rows=file&columns=target")
    grid = cells(page, "#grid")
    assert [row[:2] for row in grid] == [["", "12"], ["by_value.c", "T 6"], ["packed.c", "T 6"], ["nested.c", "T 6"]]
    expect(page.locator("#matrix")).to_contain_text(f"columns 1–{len(grid[0]) - 1} of 12")
    check_usable(page)


def test_a_failure_keeps_its_output_behind_large_ones_and_a_cut_is_counted(project, page):
    project.write("large", "".join(f"{n:1800}\n" for n in range(100)))
    project.suite("""
        axes.n.range = [1, 250]
        tasks.known = { run = "cat large; false {n}", xfail = "known" }
        tasks.last = { run = "seq 5000; echo last words; exit 1" }
    """).run()
    report(page, project, view="id=last")
    expect(page.locator("[data-title=stdout]")).to_contain_text(
        re.compile("the end of it: 1,000 lines of 5,001 lines.*last words", re.DOTALL)
    )
    visit(page, project, "id=known[n=250]")
    expect(page.locator("#entry")).to_contain_text("no room for its output")


def test_a_button_copies_the_line_that_reproduces_a_task(project, page):
    outcome = project.run("--html", "r.html", "--", "false", "x" * 300)
    visit(page, project)
    labels(page).click()
    page.get_by_role("button", name="Copy").click()
    assert page.evaluate("getSelection().toString()") == outcome.only["reproduce"]
    check_usable(page)


def point_at(page, share):
    """Moves the mouse to a place in the timeline's first lane, and returns what is then said below it."""
    box = page.locator("#timeline").bounding_box()
    page.mouse.move(box["x"] + 55 + share * (box["width"] - 60), box["y"] + 20)
    page.evaluate("new Promise(requestAnimationFrame)")
    assert page.locator("#timeline").bounding_box() == box
    return page.locator(".pointed").inner_text()


def test_the_timeline_has_each_attempts_time_and_no_dead_gap(project, page):
    long_name = "x" * 200
    suite = f'tasks.{long_name} = {{ run = "test -e tried || {{ touch tried; sleep 1; false; }}", retries = 1 }}'
    project.suite(suite).run("-j1")
    report(page, project, view="tab=timeline")
    first = covey.open_run().result(long_name).attempt(1)
    said = re.fullmatch(r"fail in ([\d.]+)s, attempt 1 of x+", point_at(page, 0.1))
    assert float(said[1]) == pytest.approx(first.seconds, abs=0.06)
    project.suite(suite + '\ntasks.later.run = "sleep 1"')
    project.launcher = ["sh", "-c", 'sleep 4; exec "$@"', "sh"]
    project.run("--resume", "-j1")
    report(page, project, view="tab=timeline")
    expect(page.locator("#pauses")).to_contain_text("a time in which nothing ran")
    page.get_by_role("link", name="List the longest tasks").click()
    expect(labels(page)).to_have_text(["later", long_name])


def test_a_click_near_a_red_mark_takes_that_among_thousands(project, page):
    project.run("--html", "r.html", "-j1", "-a", "n=1..3000", "--", "test", "{n}", "!=", "1500")
    visit(page, project, "tab=timeline")
    find_red = """canvas => {
        const row = canvas.getContext("2d").getImageData(0, 4, canvas.width, 1).data;
        return row.findIndex((value, at) => at % 4 === 3 && value > 0) >> 2;
    }"""
    page.wait_for_function("document.querySelector('#timeline')?.width > 300")
    page.locator("#timeline").click(position={"x": page.locator("#timeline").evaluate(find_red) + 3, "y": 20})
    expect(page.locator("#entry h2 code")).to_contain_text("[n=1500]")


def test_gangs_and_devices_show_their_members_and_holders(project, page):
    member = "import os, sys, time; rank = os.environ['COVEY_RANK']; print('I am', rank, flush=True); time.sleep(99 * (rank == '0')); sys.exit(3)"
    project.suite(f"""
        devices.board = {{ kind = "command", key = "arm", prefix = ["env"], shell = true }}
        tasks.pair = {{ run = {json.dumps([sys.executable, "-c", member])}, gang.size = 2 }}
        tasks.flashed = {{ run = "echo on the board; false", device = "arm" }}
    """).run("-j2")
    report(page, project, view="id=pair")
    expect(page.locator(".section").first).to_contain_text(re.compile("fail.*rank 1.*exit status 3.*I am 1", re.DOTALL))
    expect(page.locator(".section")).to_have_count(2)
    check_usable(page)
    visit(page, project, "id=flashed")
    expect(page.locator("[data-fact=device]")).to_have_text("board")
    expect(page.locator("#entry pre")).to_have_text("on the board")
    open_tab(page, "Timeline")
    expect(page.locator("#timeline")).to_have_css("height", "102px")  # a lane for each member


def test_a_tasks_text_stays_text(project, page):
    markup = "</script><!--<img src=x onerror=alert(1)>@@PARTS@@"
    project.run("--html", "r.html", "-a", f"v={markup},b", "--", "printf 'a\\0\\033[1m\\377]]>%s' {v}; false")
    visit(page, project)
    assert cells(page, "#grid")[1][0] == markup
    labels(page).first.click()
    expect(page.locator("#entry pre")).to_contain_text(f"a\\x00\\xff]]>{markup}")
    assert page.locator("img").count() == 0


def test_an_address_that_makes_no_sense_breaks_nothing(project, page, second_run):
    for view in (
        "id=__proto__",
        "tab=constructor&page=-3",
        "where=x&rows=y&down=9",
        "tab=metrics&metric=z&x=q&inner=5",
        "change=x&cause=y",
    ):
        visit(page, project, view)
        expect(page.locator("#panel .card").first).to_be_visible()


def test_a_hundred_thousand_tasks_make_a_small_page(project, page):
    project.suite("""
        axes = { a.range = [1, 1000], b.range = [1, 100] }
        tasks.t = { run = "false {a} {b}", skip = "no", rules = [{ when = { a = 777, b = 88 }, skip = false }] }
    """).covey("run", "--html", "r.html")
    visit(page, project)
    grid = cells(page, "#grid")
    assert (grid[0][1], grid[1][:2]) == ("88", ["777", "✗"])
    assert page.locator("*").count() < 3000
    page.fill("#search", "a=500,")
    expect(page.locator("#found")).to_have_text("100 tasks")
    page.get_by_role("button", name="Next results").click()
    expect(labels(page).first).to_have_text("t[a=500,b=51]")
    expect(labels(page).first).to_be_in_viewport()
