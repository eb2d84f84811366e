"""The HTML report, in a real Chromium."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow


def visit(page, project):
    page.goto((project / "r.html").as_uri())


def grid(page):
    return [[cell.strip() for cell in row.split("\t")] for row in page.locator("#grid tr").evaluate_all(ROWS)]


ROWS = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent).join('\\t'))"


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


def test_the_page_opens_on_the_grid_and_what_is_newly_red(page, second_run):
    expect(page).to_have_title("Run 2 failed")
    assert grid(page) == [["", "gcc", "tcc"], ["1", "✓", "✓"], ["2", "✓", "✗"], ["10", "✓", "✓"]]
    expect(page.locator("details[open]")).to_contain_text("newly red, was pass")
    expect(page.locator("details[open] pre")).to_contain_text("-fine\n+bad")


def test_a_cell_of_the_grid_selects_its_tasks(page, second_run):
    page.select_option("#rows", "cc")
    page.select_option("#columns", "(none)")
    assert grid(page)[1:] == [["gcc", "✓ 3"], ["tcc", "✗ 1/3"]]
    page.click("#grid button >> nth=0")
    expect(page.locator("summary code")).to_have_text([f"t[cc=gcc,n={n},seed=1]" for n in (1, 2, 10)])


def test_the_plot_has_the_metric_of_each_task_that_passed(page, second_run):
    points = page.locator("#plot .point title").all_text_contents()
    assert points == ["gcc 1: 1.01", "gcc 2: 2.01", "gcc 10: 10.01", "tcc 1: 1.11", "tcc 10: 10.11"]


def test_the_timeline_is_painted(page, second_run):
    painted = "c => new Set(new Uint32Array(c.getContext('2d').getImageData(60, 0, c.width - 60, 80).data.buffer)).size"
    assert page.locator("#timeline").evaluate(painted) >= 3


def test_changes_verdicts_and_the_search_filter_the_tasks(page, second_run):
    page.click("text=1 fixed")
    expect(page.locator("summary code")).to_have_text(["t[cc=gcc,n=1,seed=1]"])
    page.click("text=1 fixed")
    page.click("#verdicts >> text=pass")
    page.fill("#search", "tcc")
    expect(page.locator("summary code")).to_have_count(2)


def test_a_tasks_text_stays_text(project, page):
    markup = "</script><!--<img src=x onerror=alert(1)>@@DATA@@"
    project.run("--html", "r.html", "-a", f"v={markup},b", "--", "printf 'a\\0\\033[1m\\377]]>%s' {v}; false")
    visit(page, project)
    expect(page.locator("details[open] pre")).to_contain_text(f"a\\x00\\xff]]>{markup}")
    assert grid(page)[1][0] == markup
    assert page.locator("img").count() == 0


def test_a_hundred_thousand_tasks_make_a_small_page(project, page):
    project.suite("""
        axes = { a.range = [1, 1000], b.range = [1, 100] }
        tasks.t = { run = "false {a} {b}", skip = "no", rules = [{ when = { a = 777, b = 88 }, skip = false }] }
    """).covey("run", "--html", "r.html")
    visit(page, project)
    assert (grid(page)[0][1], grid(page)[1][:2]) == ("88", ["777", "✗"])
    assert page.locator("*").count() < 10_000
    page.fill("#search", "a=500,")
    expect(page.locator("#scope")).to_have_text("100 shown")
