import re
import shutil

import pytest

from envfactory.recording.dashboard import serve_dashboard
from envfactory.recording.visdom import client


@pytest.fixture(scope="session")
def server():
    with serve_dashboard(0) as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def tab(browser):
    """A browser tab. The test fails on any page error, failed response or request to another machine."""
    tab = browser.new_page(viewport={"width": 1300, "height": 1400})
    tab.set_default_timeout(60_000)
    problems = []
    tab.on("pageerror", lambda error: problems.append(error))
    tab.on("response", lambda reply: problems.append(reply.url) if reply.status >= 400 else None)
    is_local = re.compile(r"http://(127\.0\.0\.1|localhost):|data:|blob:").match
    tab.on("request", lambda request: None if is_local(request.url) else problems.append(request.url))
    yield tab
    tab.close()
    assert not problems


@pytest.fixture
def short_post_intervals(monkeypatch):
    monkeypatch.setattr(client, "POST_INTERVAL", 0.05)
    monkeypatch.setattr(client, "MIN_VIDEO_INTERVAL", 0.05)
    monkeypatch.setattr(client, "CLOSE_TIMEOUT", 60)  # The final posts must complete on a busy machine.
