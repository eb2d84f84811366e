"""A page in a real Chromium."""

import contextlib
import shutil

from support import missing, wait_until

_OWN = ("file:", "data:", "http://127.0.0.1:", "https://127.0.0.1:")
PHONE = {"width": 390, "height": 800}


@contextlib.contextmanager
def chromium_page():
    """Yields a page. The test fails for an error in a script, a message on the console, or a request to elsewhere."""
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing("the program chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet, env={"PATH": "/usr/bin:/bin"})
        page = browser.new_page(ignore_https_errors=True)  # the tests sign their own certificates
        problems = []
        messages = []
        urls = []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: messages.append(message.text))
        page.on("request", lambda request: urls.append(request.url))
        page.set_default_timeout(60_000)
        yield page
        browser.close()
    problems += [message for message in messages if "a status of 4" not in message]
    problems += [url for url in urls if not url.startswith(_OWN)]
    assert problems == [], problems


def labels(page, where="#list"):
    return page.locator(f"{where} .row code")


def open_tab(page, name):
    page.get_by_role("navigation", name="Parts of the run").get_by_role("link", name=name).click()


def cells(page, table):
    """Returns the texts of a table's rows."""
    page.wait_for_selector(table)
    return page.locator(f"{table} tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
    )


def check_usable(page):
    """Fails if axe finds a fault in the page as it is, in light or dark, or if the page is too wide for a phone."""
    from axe_playwright_python.sync_playwright import Axe

    page.wait_for_selector(".loading", state="detached")
    desktop = page.viewport_size
    for scheme, size in (("light", desktop), ("dark", PHONE)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size(size)
        wait_until(lambda: page.evaluate("document.documentElement.scrollWidth <= innerWidth"))
        found = Axe().run(page)
        assert not found.violations_count, found.generate_report()
    page.emulate_media(color_scheme="light")
    page.set_viewport_size(desktop)
