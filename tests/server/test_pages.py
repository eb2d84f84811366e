"""The server's pages, in a real Chromium."""

import pytest
from playwright.sync_api import expect

import covey

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)


def sign_in(page, server, user="owner", path="/"):
    page.goto(server.url + path)
    page.get_by_label("Token").fill(server.tokens.get(user, user))
    page.get_by_role("button", name="Sign in").click()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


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


def test_a_wrong_token_is_refused(server, page):
    sign_in(page, server, "no token")
    expect(page.get_by_role("alert")).to_contain_text("does not know this token")


def test_after_signing_out_a_page_asks_for_the_token(server, page):
    sign_in(page, server)
    press(page, "Sign out")
    page.goto(f"{server.url}/runs/1")
    expect(page.get_by_label("Token")).to_be_visible()


def test_a_new_run_appears_in_the_open_list(server, page):
    sign_in(page, server)
    expect(page.locator("#runs")).to_contain_text("There is none")
    server.detach("--name", "nightly", "--", "sleep", "999")
    page.get_by_role("link", name="1 nightly").click()
    expect(page).to_have_url(f"{server.url}/runs/1")


def test_the_run_and_the_workers_say_why_a_task_waits(server, page, live_run):
    sign_in(page, server, path="/runs/1")
    expect(page.locator("#unfinished")).to_contain_text("needs long")
    page.get_by_role("link", name="Workers").click()
    expect(page.locator("#pool")).to_contain_text("needs long")


def test_an_open_page_turns_red_and_leads_to_the_diff(project, server, page, live_run):
    sign_in(page, server, path="/runs/1")
    expect(page.locator(".outcome")).to_have_class("badge outcome is-mild")
    project.write("go")
    expect(page.locator(".outcome")).to_have_class("badge outcome is-red")
    expect(page.frame_locator("#report").locator("#grid")).to_contain_text("✗")
    page.locator("#reds").get_by_role("link", name="judged").click()
    expect(page.locator("#detail")).to_contain_text("-fine\n+bad")


def test_buttons_pause_and_unpause_a_run(project, server, page, live_run):
    project.wait_for("sleep")
    sign_in(page, server, path="/runs/1")
    press(page, "Pause")
    expect(page.locator(".outcome")).to_have_text("paused")
    press(page, "Unpause")
    expect(page.locator(".outcome")).to_have_text("running")


def test_a_button_stops_a_run(project, server, page, live_run):
    project.wait_for("sleep")
    sign_in(page, server, path="/runs/1")
    press(page, "Stop")
    expect(page.locator(".outcome")).to_have_text("stopped")
    assert not project.processes("sleep")
    assert server.connect().open_run(1).stop_reason == "stopped by owner"


def test_a_button_runs_the_red_tasks_again(server, page, live_run):
    server.connect().stop(1)
    sign_in(page, server, path="/runs/1")
    press(page, "Rerun failed")
    expect(page).to_have_url(f"{server.url}/runs/2")


def test_names_and_output_stay_text_and_files_are_only_saved(project, server, page):
    markup = "<img src=x onerror=alert(1)>\"'</pre></textarea><script>alert(2)</script>"
    child = """echo '{"name": "<i>", "run": "true"}' >{children}; echo {v}; echo {v} >{out}/page.html"""
    connection = server.connect()
    suite = covey.Suite().axis("v", [markup]).task("t", run=child).task("red", run="echo {v}; false")
    run = connection.run(suite, name=markup, description=markup)
    page.on("dialog", lambda dialog: pytest.fail(dialog.message))
    sign_in(page, server, path=f"/runs/{run.number}")
    expect(page.locator("h1")).to_contain_text(markup)
    expect(page.frame_locator("#report").locator("details[open] pre")).to_contain_text(markup)
    page.get_by_role("link", name="All tasks").click()
    page.get_by_role("link", name="/<i>").click()
    page.locator("p", has_text="A child of").get_by_role("link").click()
    expect(page.locator("#detail")).to_contain_text(markup)
    expect(page.get_by_role("link", name="/<i>")).to_be_visible()
    assert page.locator("img, i, body script:not([src])").count() == 0
    with page.expect_download() as download:
        page.get_by_role("link", name="page.html").click()
    assert download.value.path().read_text() == f"{markup}\n"


def test_a_form_edits_a_run(server, page, live_run):
    sign_in(page, server, path="/runs/1")
    page.get_by_text("Edit").click()
    page.get_by_label("Priority").fill("7")
    press(page, "Save")
    expect(page.locator("#head")).to_contain_text("priority 7")


def test_a_form_shares_a_run_with_a_reader_who_gets_no_buttons(server, page, live_run):
    sign_in(page, server, path="/runs/1")
    page.get_by_text("Sharing").click()
    page.get_by_label("User").fill("reader")
    press(page, "Share")
    press(page, "Sign out")
    sign_in(page, server, "reader", "/runs/1")
    expect(page.locator(".outcome")).to_have_text("running")
    assert page.get_by_role("button").all_inner_texts() == ["Sign out"]


def test_a_readers_open_page_loses_the_run_with_the_right(server, page, live_run):
    server.connect().share(1, "reader", "read")
    sign_in(page, server, "reader", "/runs/1")
    expect(page.locator(".outcome")).to_have_text("running")
    server.connect().unshare(1, "reader")
    expect(page.get_by_role("alert")).to_contain_text("there is no run 1")
