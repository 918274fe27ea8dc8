"""What the tests of the page share."""

import contextlib
import socket
import threading
from urllib.parse import urlsplit

from playwright.sync_api import expect


class Tunnel:
    """Forwards another port to the dashboard, as SSH does, unless it is cut."""

    def __init__(self, url):
        self.is_cut, self._open = False, []
        self._listener, self._target = socket.create_server(("127.0.0.1", 0)), urlsplit(url).port
        self.url = url.replace(f":{self._target}/", f":{self._listener.getsockname()[1]}/")
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_cut = True
        for each in self._open:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):  # The dashboard has ended.
            while near := self._listener.accept()[0]:
                if self.is_cut:
                    near.close()
                    continue
                self._open += [near, far := socket.create_connection(("127.0.0.1", self._target))]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def chart_range(page):
    return page.evaluate("document.querySelector('#chart').layout.xaxis.range.map((end) => +new Date(end))")


def expect_pressed(page, name):
    expect(page.get_by_role("button", name=name, exact=True)).to_have_attribute("aria-pressed", "true")


def pick(page, job):
    option = page.locator("#process option", has_text=f"pid {job.pid} ")
    page.select_option("#process", option.get_attribute("value"))


def point_at(page, seconds_since_the_epoch):
    """Returns where the chart shows that time."""
    page.locator("#chart").scroll_into_view_if_needed()
    (start, end), box = chart_range(page), page.locator("#chart .nsewdrag").first.bounding_box()
    return box["x"] + box["width"] * (1000 * seconds_since_the_epoch - start) / (end - start), box["y"] + 20


def drag(page, start, end):
    page.mouse.move(*start), page.mouse.down()
    page.mouse.move(*end, steps=4), page.mouse.up()
