"""A page in a real Chromium."""

import contextlib
import shutil

from support import missing

_OWN = ("file:", "data:", "http://127.0.0.1:")


@contextlib.contextmanager
def chromium_page():
    """Yields a page. The test fails for an error in a script, a message on the console, or a request to elsewhere."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing("the program chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet, env={"PATH": "/usr/bin:/bin"})
        page = browser.new_page()
        problems = []
        messages = []
        urls = []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: messages.append(message.text))
        page.on("request", lambda request: urls.append(request.url))
        yield page
        browser.close()
    problems += [message for message in messages if "a status of 4" not in message]
    problems += [url for url in urls if not url.startswith(_OWN)]
    assert problems == [], problems
