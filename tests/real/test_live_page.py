"""The live page, used in headless Chromium by way of its debugging protocol."""

import itertools
import json
import os
from urllib.request import ProxyHandler, build_opener

import pytest
from websockets.sync.client import connect

from servers import HELLO
from support import PATIENCE, Tarpit, curl, rule_file, wait_for
from test_report import BROWSER_FLAGS


class Page:
    def __init__(self, socket):
        self.socket, self.numbers, self.events = socket, itertools.count(), []
        for domain in ("Runtime", "Network"):
            self.command(f"{domain}.enable")

    def command(self, method, **params):
        number = next(self.numbers)
        self.socket.send(json.dumps({"id": number, "method": method, "params": params}))
        while (message := json.loads(self.socket.recv(3 * PATIENCE))).get("id") != number:
            self.events.append(message)
        return message.get("result", {})

    def value(self, expression):
        return (
            self.command("Runtime.evaluate", expression=expression, returnByValue=True).get("result", {}).get("value")
        )

    def texts(self, selector):
        """Of what a user can see."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.value(f"{found}.filter((e) => e.checkVisibility()).map((e) => e.textContent)") or []

    def shows(self, selector, text):
        wait_for(
            lambda: any(text in shown for shown in self.texts(selector)), lambda: f"{text} in {self.texts('main')}"
        )

    def submit(self, form, **fields):
        for name, value in fields.items():
            field = f"document.querySelector('.{form} [name={name}]')"
            self.value(f"{field}.value = {json.dumps(value)}; {field}.dispatchEvent(new Event('change'))")
        self.value(f"document.querySelector('.{form} button').click()")

    def seen(self, event):
        return [message["params"] for message in self.events if message["method"] == event]


@pytest.fixture
def browse(tmp_path, spawn, cleanup):
    """`browse(tarpit)` opens its page. No script may fail, and no request may go elsewhere."""
    flags = [*BROWSER_FLAGS, f"--user-data-dir={tmp_path / 'profile'}", "--remote-debugging-port=0"]
    browser = spawn("chromium", *flags, *(["--no-sandbox"] if os.geteuid() == 0 else []), "about:blank")
    address = browser.wait_log(r"DevTools listening on ws://([^/]+)")[1]

    def pages():
        listed = json.load(build_opener(ProxyHandler({})).open(f"http://{address}/json", timeout=PATIENCE))
        return [target["webSocketDebuggerUrl"] for target in listed if target["type"] == "page"]

    page, homes = Page(cleanup.enter_context(connect(wait_for(pages, "a tab")[0], proxy=None))), []

    def open_page(tarpit):
        homes.append(f"http://{tarpit.ports['admin']}/")
        page.command("Page.navigate", url=homes[-1])
        page.shows("h1", "tarpit")
        return page

    yield open_page
    assert page.seen("Runtime.exceptionThrown") == []
    asked = [event["request"]["url"] for event in page.seen("Network.requestWillBeSent")]
    assert asked and all(url.startswith((*homes, "data:")) for url in asked)


def test_a_fault_is_injected_seen_and_cleared(proxy, nginx, browse, spawn):
    tarpit = proxy(nginx.http)
    page = browse(tarpit)
    page.shows(".rules", "No rule is armed.")
    assert page.texts(".proxy h3") == ["Traffic", "Calls waiting", "Mean latency"]

    page.submit("inject", fault="delay", value="200")
    page.shows(".outcome", "needs a unit")
    page.submit("inject", fault="hang", path="/index.html", lease="90s")
    page.shows(".outcome", "Armed on test: hang at request if path /index.html.")
    caller = spawn("curl", "-q", "--silent", tarpit.url("/index.html"))
    assert curl(tarpit.url()).body == HELLO
    wait_for(lambda: page.texts(".rules td")[3:7] == ["armed", "1", "1", "1"], "the rule's counts")
    assert page.texts(".rules td")[7].startswith("1:")
    page.shows(".proxy .note", "oldest call")
    page.shows(".findings", "never gave up")

    drawing = "document.querySelectorAll('canvas')[1].toDataURL()"
    before = page.value(drawing)
    wait_for(lambda: page.value(drawing) != before, "the chart to move")

    page.submit("clear")
    page.shows(".outcome", "Lifted 1 rule.")
    assert (caller.wait(), caller.log) == (0, HELLO.decode())
    tarpit.stop()
    page.shows(".problem", "does not answer")


def test_every_fault_of_the_form_is_taken_as_it_is_suggested(proxy, nginx, browse):
    page = browse(proxy(nginx.http))
    page.shows(".rules", "No rule is armed.")
    faults = page.value("[...document.querySelector('[name=fault]').options].map((option) => option.value)")
    assert len(faults) == 10
    for fault in faults:
        page.submit("inject", fault=fault)
        page.shows(".outcome", f"Armed on test: {fault}")


def test_a_token_is_asked_for_and_markup_stays_text(tmp_path, nginx, browse):
    markup = "<img src=x onerror=alert(1)><i>a</i>"
    with Tarpit(tmp_path / "t", rule_file(nginx.http), env={"TARPIT_ADMIN_TOKEN": "sesame"}) as tarpit:
        made = {"name": markup, "listen": "127.0.0.1:0", "upstream": markup}
        flags = ["-H", "Authorization: Bearer sesame", "-d", json.dumps(made)]
        assert curl(f"http://{tarpit.ports['admin']}/proxies", *flags).status == 201
        page = browse(tarpit)
        page.shows(".sign-in", "needs its admin token")
        page.submit("sign-in", token="wrong")
        page.shows(".outcome", "invalid auth token")
        assert page.texts(".proxy") == []

        page.submit("sign-in", token=" sesame ")
        page.shows(".proxy h2", markup)
        page.submit("inject", proxy=markup, fault="reset")
        page.shows(".rules", markup)
        assert page.texts(".sign-in") == [] and page.value("document.querySelectorAll('img, i').length") == 0
