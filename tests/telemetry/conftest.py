import pytest

import mmgp
from isolation import environment


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    with mmgp.dashboard.launch(0, open_browser=False) as handle:
        yield handle.url


@pytest.fixture
def new_context():
    """Makes browser contexts. An error on any of their pages, or a request to another host, fails the test."""
    from playwright.sync_api import expect  # The other tests in this folder run where there is no Playwright.

    from benchmarks import browser

    if browser.find() is None:
        pytest.skip("there is no Chromium")
    expect.set_options(timeout=60_000)
    faults = []
    with browser.launch() as chromium:

        def make(**options):
            context = chromium.new_context(**{"viewport": {"width": 1024, "height": 768}, **options})
            context.set_default_timeout(60_000)
            context.on("weberror", lambda failure: faults.append(failure.error))
            context.on("dialog", faults.append)
            context.on("console", lambda message: message.type == "warning" and faults.append(message.text))
            context.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request.url))
            return context

        yield make
        assert faults == []


@pytest.fixture
def page(new_context):
    return new_context().new_page()
