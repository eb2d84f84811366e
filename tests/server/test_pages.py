"""The server's pages, in a real Chromium. tests/reports/test_html.py has the view of a run as such."""

import re

import pytest
from playwright.sync_api import expect
from support import wait_until
from support.browser import cells, check_usable, labels, open_tab
from support.repositories import Repository
from support.servers import Served, nginx_before, write_certificate

import covey

pytestmark = pytest.mark.slow


def sign_in(page, server, user="owner", path="/", url=None):
    page.goto((url or server.url) + path)
    page.get_by_label("Token").fill(server.tokens.get(user, user))
    page.get_by_role("button", name="Sign in").click()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def outcome(page):
    return page.locator("#head .outcome")


@pytest.fixture
def live_run(project, server):
    """Run 1, in which `judged` fails once there is a file `go`, and `later` waits for the endless `long`."""
    project.write("expected", "fine\n")
    project.suite(f"""
        [tasks]
        judged = {{ run = "until [ -e {project / "go"} ]; do sleep 0.05; done; echo bad", expect = "expected" }}
        long = {{ run = ["sleep", "999"] }}
        later = {{ run = "true", needs = "long" }}
    """)
    server.detach()


def test_a_wrong_token_is_refused_and_signing_out_ends_a_right_one(server, page):
    sign_in(page, server, "no token")
    expect(page.get_by_role("alert")).to_contain_text("does not know this token")
    check_usable(page)
    sign_in(page, server)
    press(page, "Sign out")
    page.goto(f"{server.url}/runs/1")
    expect(page.get_by_label("Token")).to_be_visible()


def test_an_update_of_the_list_leaves_the_focus_and_the_elements_alone(server, page, live_run):
    sign_in(page, server)
    link = page.get_by_role("link", name="1", exact=True)
    link.focus()
    server.detach("--name", "nightly", "--", "true")
    expect(page.get_by_role("link", name="2 nightly", exact=True)).to_be_visible()
    expect(link).to_be_focused()
    expect(page.locator("#trends")).to_contain_text("nightly")
    link.hover()
    page.mouse.down()
    for _ in "12":
        with page.expect_response("**/view/runs*"):
            pass
    page.mouse.up()
    expect(page).to_have_url(f"{server.url}/runs/1")


def test_the_list_has_trends_and_filters(project, server, page):
    repository = Repository(project)
    long_name = "nightly-" + "x" * 150
    for name, status in ((long_name, 0), (long_name, 1), ("quick", 0)):
        repository.commit({"covey.toml": f'tasks.t.run = "exit {status}" # {name}'})
        project.run("--name", name)
    repository.git("checkout", "-qb", "topic")
    server.act_as("stranger").run()
    sign_in(page, server, "admin")
    trend = page.locator(f"[data-name={long_name}]")
    expect(trend).to_contain_text("owner · 1 red of 1; 0 in the run before")
    assert [bar.get_attribute("title")[:12] for bar in trend.locator(".trend a").all()] == [
        "run 1 passed",
        "run 2 failed",
    ]
    check_usable(page)
    numbers = page.locator("#runs td:first-child a")
    for field, text, found in (("name", "NIGHT", "21"), ("user", "stranger", "4"), ("branch", "topic", "4")):
        page.get_by_role("searchbox", name=field).fill(text)
        expect(numbers).to_have_text([re.compile(f"^{number} ") for number in found])
        page.go_back()
    page.get_by_label("state").select_option("failed")
    page.reload()
    expect(numbers).to_have_text([f"2 {long_name}"])


def test_the_run_and_the_workers_say_why_a_task_waits(server, page, live_run):
    sign_in(page, server, path="/runs/1")
    expect(page.locator("#unfinished")).to_contain_text("needs long")
    check_usable(page)
    page.get_by_role("link", name="Workers").click()
    expect(page.locator("#pool")).to_contain_text("needs long")
    check_usable(page)


def test_an_open_page_turns_red_under_its_filter_and_leads_to_the_diff(project, server, page, live_run):
    sign_in(page, server, path="/runs/1")
    expect(outcome(page)).to_have_class("badge outcome mild")
    expect(page.locator("#to-go")).to_have_text("3 to go")
    page.locator("#search").press_sequentially("differs")
    expect(page.locator("#found")).to_have_text("0 tasks")
    project.write("go")
    expect(outcome(page)).to_have_class("badge outcome red")
    expect(page.locator("#to-go")).to_have_text("2 to go")
    expect(labels(page)).to_have_text(["judged"])
    expect(page.locator("#search")).to_be_focused()
    expect(labels(page, "#unfinished")).to_have_text(["long", "later"])
    labels(page).click()
    expect(page.locator("[data-title=diff]")).to_contain_text("-fine\n+bad")


def test_a_running_task_shows_its_output_and_curve_and_then_its_result(project, server, page):
    def wait(name):
        return f"until [ -e {project / name} ]; do sleep 0.05; done"

    script = f"seq -f loss=%g 300; {wait('more')}; echo loss=0.5; {wait('end')}"
    project.suite(f"tasks.t = {{ run = '{script}', metrics.loss = 'loss=(\\S+)' }}")
    server.detach()
    sign_in(page, server, path="/runs/1")
    labels(page, "#unfinished").click()
    expect(page.locator("#curves .pointed")).to_have_text("step 300: loss 300")
    output = page.locator("#entry pre")
    assert output.evaluate("box => box.scrollTop") > 1000
    output.evaluate("box => { box.scrollTop = 100; return new Promise(requestAnimationFrame); }")
    project.write("more")
    expect(page.locator("#curves .pointed")).to_have_text("step 301: loss 0.5")
    assert output.evaluate("box => box.scrollTop") == 100
    check_usable(page)
    project.write("end")
    expect(page.locator("#entry h2")).to_contain_text("pass")


def test_buttons_pause_unpause_and_stop_a_run(project, server, page, live_run):
    project.wait_for("sleep")
    sign_in(page, server, path="/runs/1")
    page.get_by_role("button", name="Pause").press("Enter")
    expect(outcome(page)).to_have_text("paused")
    expect(page.get_by_role("button", name="Unpause")).to_be_focused()
    page.keyboard.press("Enter")
    expect(outcome(page)).to_have_text("running")
    assert project.covey("pause", "-k", "long").status == 0
    expect(page.locator("#unfinished")).to_contain_text("paused")
    press(page, "Unpause")
    expect(page.locator("#actions button")).to_have_text(["Pause", "Stop"])
    expect(page.locator("#unfinished")).not_to_contain_text("paused")
    press(page, "Stop")
    expect(outcome(page)).to_have_text("stopped")
    assert not project.processes("sleep")
    assert server.connect().open_run(1).stop_reason == "stopped by owner"


def test_a_double_click_runs_the_red_tasks_again_once(server, page, live_run):
    server.connect().stop(1)
    sign_in(page, server, path="/runs/1")
    page.get_by_role("button", name="Rerun failed").dblclick()
    expect(page).to_have_url(f"{server.url}/runs/2")
    page.get_by_role("button", name="Pause").dispatch_event("click", {"detail": 2})
    key = page.locator("main").get_attribute("data-key")
    twice = [page.request.post(f"{server.url}/runs/1/rerun", form={"key": key, "once": "a"}).url for _ in "12"]
    assert twice == [f"{server.url}/runs/3"] * 2
    assert not server.connect().status(2).paused
    assert len(server.connect().list_runs()) == 3


def test_the_changes_are_those_of_diff_among_other_projects_and_names(project, server, page):
    project.suite('tasks.t.run = "true"').run("--name", "a")
    project.suite('tasks.t.run = "false"').run("--name", "b")
    project.write("other/covey.toml", 'tasks.u.run = "true"')
    project.run("other")
    project.run("--name", "c")
    sign_in(page, server, path="/runs/4")
    for expected in ("From run 2 to run 4: no change, 1 still red", "From run 1 to run 4: 1 newly red"):
        assert project.covey("diff").out.splitlines()[-1] == expected
        expect(page.locator("#totals")).to_have_text(expected.partition(": ")[2])
        server.connect().edit(1, name="c")
    labels(page).click()
    expect(page.locator("#conclusion")).to_have_text(project.covey("history", "t").out.splitlines()[-1])
    page.locator(".strip a").first.click()
    expect(page.locator("#entry h2")).to_contain_text("pass")
    project.covey("report", "--html", "r.html")
    page.goto((project / "r.html").as_uri() + "#id=t")
    expect(page.locator(".strip .cell")).to_have_count(3)


def test_one_task_of_thousands_is_found_and_every_cut_is_counted(project, server, page):
    project.write("expected", "".join(f"old {n}\n" for n in range(2000)))
    lines = (f'{{"name": "c{n}", "run": ["{"false" if n == 1099 else "true"}"]}}\n' for n in range(1100))
    project.write("children", "".join(lines))
    project.write(
        "r.xml",
        '<testsuite><testcase name="c"><failure message="m">a traceback</failure><system-out>said</system-out></testcase></testsuite>',
    )
    project.suite("""
        axes.n.range = [1, 5000]
        tasks.many = { run = "false {n}", skip = "no", rules = [{ when.n = "4?", skip = false }, { when.n = "1??", skip = false }] }
        tasks.long = { run = "seq 2000", expect = "expected" }
        tasks.parent = { run = "cat children >{children}; cd {out}; seq 1100 | xargs touch", inputs = "children" }
        tasks.cases = { run = "cp r.xml {scratch}", inputs = "r.xml", results = { format = "junit", file = "{scratch}/r.xml" } }
    """).run()
    sign_in(page, server, path="/runs/1/tasks")
    page.locator("#counts").get_by_role("button", name="113 fail").click()
    expect(page.locator("#list")).to_contain_text("1–50 of 113")
    page.fill("#search", "n=177")
    labels(page).click()
    expect(page.locator("#entry h2 code")).to_have_text("many[n=177]")
    page.goto(f"{server.url}/runs/1/task?id=long")
    expect(page.locator("[data-title=diff]")).to_contain_text("-old 197\n+1\n")
    expect(page.locator("[data-title=diff]")).to_contain_text(
        "the last 1,802 lines of the file and 1,801 of the output"
    )
    page.goto(f"{server.url}/runs/1?id=parent")
    expect(labels(page, "#within").first).to_have_text("parent/c1099")
    expect(page.locator("#within")).to_contain_text("of 1,100")
    expect(page.locator(".left-out")).to_contain_text("100 more kept files")
    page.goto(f"{server.url}/runs/1?id=cases")
    expect(page.locator(".section pre")).to_contain_text(re.compile("a traceback.*said", re.DOTALL))


def test_names_and_output_stay_text_and_files_are_only_saved(project, server, page):
    markup = "<img src=x onerror=alert(1)>\"'</pre></textarea><script>alert(2)</script>"
    child = """echo '{"name": "<i>", "run": "true"}' >{children}; echo {v}; echo {v} >{out}/отчёт.html"""
    suite = covey.Suite().axis("v", [markup]).task("t", run=child).task("red", run="echo {v}; false")
    run = server.connect().run(suite, name=markup, description=markup)
    page.on("dialog", lambda dialog: pytest.fail(dialog.message))
    sign_in(page, server, path=f"/runs/{run.number}")
    expect(page.locator("h1")).to_contain_text(markup)
    page.get_by_role("link", name="/<i>").click()
    page.locator("p", has_text="A child of").get_by_role("link").click()
    expect(page.locator("#entry pre")).to_contain_text(markup)
    expect(page.get_by_role("link", name="/<i>")).to_be_visible()
    assert page.locator("img, i, body script:not([src])").count() == 0
    with page.expect_download() as download:
        page.get_by_role("link", name="отчёт.html").click()
    assert download.value.path().read_text() == f"{markup}\n"
    assert (
        page.request.get(download.value.url)
        .headers["content-disposition"]
        .endswith("UTF-8''%D0%BE%D1%82%D1%87%D1%91%D1%82.html")
    )
    page.get_by_text("Download", exact=True).click()
    with page.expect_download() as download:
        page.get_by_role("link", name="JUnit").click()
    assert (download.value.suggested_filename, download.value.path().read_text()[:5]) == ("run-1.xml", "<?xml")
    page.goto(f"{server.url}/runs/1/report")
    open_tab(page, "Timeline")
    expect(page.locator("#timeline")).to_be_visible()


def test_a_form_changes_only_what_was_edited(server, page, live_run):
    sign_in(page, server, path="/runs/1")
    page.get_by_text("Edit").click()
    page.get_by_label("Name").fill("mine")
    server.connect("admin").edit(1, description="theirs", priority=7)
    expect(page.locator("#head .description")).to_have_text("theirs")
    press(page, "Save")
    expect(page.locator("h1")).to_contain_text("mine")
    run = server.connect().open_run(1)
    assert (run.description, run.priority) == ("theirs", 7)
    page.get_by_label("Priority").fill("9" * 9)
    press(page, "Save")
    expect(page.get_by_role("alert")).to_have_text("The priority must be a whole number from -1,000,000 to 1,000,000")
    expect(page.get_by_label("Priority")).to_have_value("9" * 9)
    check_usable(page)


def test_a_reader_gets_no_controls_and_loses_the_page_with_the_right(server, page, live_run):
    sign_in(page, server, path="/runs/1")
    page.get_by_text("Sharing").click()
    page.get_by_label("User").fill("reader")
    press(page, "Share")
    expect(page.locator("#settings")).to_contain_text("reader: read")
    press(page, "Sign out")
    sign_in(page, server, "reader", "/runs/1")
    expect(page.locator("#changes")).to_contain_text("Only its owner and admins see")
    assert page.get_by_role("button").all_inner_texts() == ["Sign out"]
    server.connect().unshare(1, "reader")
    expect(page.get_by_role("alert")).to_contain_text("there is no run 1")


def use_over_tls(project, server, page, url):
    """Uploads, follows and downloads a run at this URL, and works its page."""
    assert project.covey("login", url, "--ca", project.folder.parent / "cert.pem").status == 0
    project.server_url = url
    project.run_options = ["--on", url]
    project.write("data", "x" * 3_000_000)
    script = f"wc -c <data; until [ -e {project / 'go'} ]; do sleep 0.05; done; false"
    process = project.suite(f'tasks.t = {{ run = "{script}", inputs = "data" }}').start_run()
    wait_until(lambda: project.covey("status").status == 0)
    sign_in(page, server, path="/runs/1?id=t", url=url)
    expect(page.locator("#entry pre")).to_have_text("3000000")
    assert [(cookie["secure"], cookie["httpOnly"]) for cookie in page.context.cookies()] == [(True, True)]
    press(page, "Pause")
    expect(outcome(page)).to_have_text("paused")
    press(page, "Unpause")
    project.write("go")
    assert project.finish(process).verdicts == {"t": "fail"}
    press(page, "Rerun failed")
    expect(page).to_have_url(f"{url}/runs/2")
    expect(labels(page)).to_have_text(["t"])
    page.get_by_role("link", name="Runs").click()
    assert len(cells(page, "#runs table")) == 3
    page.goto("about:blank")  # or it would go on asking a server that has gone


def test_the_pages_work_with_the_servers_own_tls(project, page, monkeypatch):
    certificate, key = write_certificate(project.folder.parent)
    with Served(project, monkeypatch, "-j2", "--trust-users", "--tls-cert", certificate, "--tls-key", key) as server:
        use_over_tls(project, server, page, server.url)


def test_the_pages_work_behind_nginx(project, page, monkeypatch):
    with Served(project, monkeypatch, "-j2", "--trust-users", "--behind-proxy") as server, nginx_before(server) as url:
        use_over_tls(project, server, page, url)
