"""A page in a real Chromium."""

import contextlib
import shutil

from support import missing

_OWN = ("file:", "data:", "http://127.0.0.1:")


@contextlib.contextmanager
def chromium_page():
    """It fails for an error in a script, a word on the console, or a request to elsewhere."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing("the program chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet, env={"PATH": "/usr/bin:/bin"})
        page, troubles = browser.new_page(), []
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("console", lambda message: "a status of 4" in message.text or troubles.append(message.text))
        page.on("request", lambda request: request.url.startswith(_OWN) or troubles.append(request.url))
        yield page
        browser.close()
    assert troubles == [], troubles
