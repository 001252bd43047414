"""The HTML report, as headless Chromium builds it."""

import json
import os
import re
import signal
import subprocess
from dataclasses import dataclass, field
from html.parser import HTMLParser

import pytest

from support import PATIENCE, TARPIT, environment, program, run

BROWSER_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
).split()

SHOP = """
services:
  shop:
    workers: 5
    routes: { /checkout: [{ call: inventory/stock }] }
  inventory:
    routes: { /stock: [{ work: 10ms }] }
phases:
  - { name: steady, for: 500ms }
  - { name: outage, for: 1s, rules: { inventory: [{ name: slow, delay: 100ms }] } }
"""
LOAD = """
load:
  checkout: { to: shop/checkout, rate: 40/s, timeout: 2s }
"""
VARIANTS = """
variants:
  lax: {}
  strict: { guards: { inventory: [{ timeout: 50ms }] } }
"""
MEASURES = ["Goodput", "Latency", "Calls in flight", "Busy workers", "Queue depth"]


@dataclass
class Element:
    tag: str
    attributes: dict = field(default_factory=dict)
    children: list = field(default_factory=list)

    @property
    def text(self):
        return "".join(child if isinstance(child, str) else child.text for child in self.children)

    def descendants(self):
        for child in self.children:
            if isinstance(child, Element):
                yield child
                yield from child.descendants()

    def select(self, path):
        """Descendants by steps such as `table td`, where a step is a tag or a `.class`."""
        step, _, rest = path.partition(" ")
        found = [
            element
            for element in self.descendants()
            if step in (element.tag, *(f".{name}" for name in element.attributes.get("class", "").split()))
        ]
        return [inner for element in found for inner in element.select(rest)] if rest else found

    def texts(self, path):
        return [element.text for element in self.select(path)]


class Parser(HTMLParser):
    """For what a browser has serialised, in which every element that can be closed is."""

    def __init__(self):
        super().__init__()
        self.open = [Element("document")]

    def handle_starttag(self, tag, attributes):
        element = Element(tag, dict(attributes))
        self.open[-1].children.append(element)
        if tag not in {"meta", "link", "img", "br", "hr", "input"}:
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def browse(file):
    """The page once its scripts have run, which they must do without a word on the console."""
    flags = [*BROWSER_FLAGS, f"--user-data-dir={file.parent / 'profile'}", "--enable-logging=stderr"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = [program("chromium"), *flags, "--dump-dom", file.as_uri()]
    # A browser's first start on a busy machine takes longer than `run` allows.
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=3 * PATIENCE)
    assert done.returncode == 0, done.stderr
    assert not re.findall(r".*:CONSOLE\b.*", done.stderr)
    parser = Parser()
    parser.feed(done.stdout)
    return parser.open[0]


def render(folder, text, *driver, status=0):
    """Runs an experiment, and returns its page and its JSON."""
    file, page, figures = folder / "experiment.yaml", folder / "report.html", folder / "report.json"
    file.write_text(text)
    done = run(TARPIT, "experiment", file, "--admin", "off", "--html", page, "--json", figures, *driver)
    assert done.returncode == status, done.stdout + done.stderr
    return browse(page), json.loads(figures.read_text())


def drawn(element):
    """How many charts there are, all of which must have a canvas of some size."""
    charts = element.select(".chart")
    for chart in charts:
        (canvas,) = chart.select("canvas")
        assert int(canvas.attributes["width"]) > 100 and int(canvas.attributes["height"]) > 100
    return len(charts)


def rows(table):
    header, *body = table.select("tr")
    return [dict(zip(header.texts("th"), line.texts("td"), strict=True)) for line in body]


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    expect = """
expect:
  - { variant: strict, phase: outage, success: "< 50%" }
  - { variant: lax, phase: outage, p50: "< 1ms" }
"""
    return render(tmp_path_factory.mktemp("variants"), "name: Two timers" + SHOP + LOAD + VARIANTS + expect, status=1)


def test_each_variant_has_a_chart_of_each_measure(compared):
    page, _ = compared
    assert page.texts("h1") == ["Two timers"]
    assert page.texts("header h3") == ["lax", "strict"]
    assert ["50ms" in header for header in page.texts("header")] == [False, True]
    assert page.texts(".measure h3") == MEASURES
    assert drawn(page) == 2 * len(MEASURES)


def test_the_verdict_and_the_tables_agree_with_the_json(compared):
    page, figures = compared
    (verdict,) = page.select(".verdict")
    assert "failed" in verdict.attributes["class"].split() and verdict.text.startswith("FAILED: 1 of 2")

    checks, results = map(rows, page.select("table")[:2])
    assert {check["variant"]: check[""] for check in checks} == {"strict": "held", "lax": "failed"}
    assert [check["measured"] for check in checks] == [check["measured"] for check in figures["expectations"]]
    assert len(results) == 4
    assert sorted((result["variant"], int(result["sent"]), int(result["timed out"])) for result in results) == sorted(
        (result["variant"], result["sent"], result["timed_out"]) for result in figures["results"]
    )
    assert {"By service", "By proxy"} <= set(page.texts("details summary"))


def test_the_page_names_nothing_to_load(compared):
    page, _ = compared
    loading = {"src", "srcset", "href", "data", "action", "poster", "background"}
    assert [element.tag for element in page.descendants() if loading & element.attributes.keys()] == []
    assert not re.search(r"url\(|@import", "".join(page.texts("style")))
    # The chart library's banner credits its home page, in a comment.
    code = re.sub(r"/\*!.*?\*/", "", "".join(page.texts("script")))
    assert "uPlot" in code and not re.search(r"\b(https?|wss?)://", code)
    (policy,) = (meta for meta in page.select("meta") if meta.attributes.get("http-equiv") == "Content-Security-Policy")
    assert policy.attributes["content"].startswith("default-src 'none';")


def test_a_sweep_has_its_two_curves(tmp_path):
    sweep = """
sweep: { t: [20ms, 50ms, 1s] }
guards: { inventory: [{ timeout: "${t}" }] }
"""
    page, _ = render(tmp_path, "name: A sweep" + SHOP + LOAD + sweep)
    assert "Sweep of t" in page.texts("h2")
    curves, over_time = page.select(".variants")
    assert curves.texts("h3") == ["Calls that ended", "Wrongly aborted"]
    assert drawn(curves) == 2
    assert over_time.texts("header h3") == ["t=20ms", "t=50ms", "t=1s"]
    assert drawn(over_time) == 3 * len(MEASURES)


def test_an_outside_driver_is_charted_from_the_proxies(tmp_path):
    driver = ["--", "sh", "-c", f'exec {program("wrk")} -t 1 -c 2 -d 2s "http://$TARPIT_PROXY_SHOP/checkout"']
    page, _ = render(tmp_path, "name: Driven by wrk" + SHOP, *driver)
    assert page.texts(".measure h3") == [measure for measure in MEASURES if measure != "Latency"]
    assert drawn(page) == len(MEASURES) - 1
    assert page.select(".measure")[0].texts(".key") == ["shop", "inventory"]
    assert rows(page.select("table")[0])[0]["proxy"] == "shop"


def test_an_interrupted_run_says_so_and_charts_what_ran(tmp_path, spawn):
    file = tmp_path / "experiment.yaml"
    file.write_text("name: Cut short" + SHOP.replace("for: 1s", "for: 1m") + LOAD + VARIANTS)
    running = spawn(TARPIT, "experiment", file, "--admin", "off", "--html", tmp_path / "report.html")
    running.wait_log("lax: outage")
    running.child.send_signal(signal.SIGINT)
    assert running.wait() == 2

    page = browse(tmp_path / "report.html")
    assert page.texts(".verdict strong")[0].startswith("INTERRUPTED in lax")
    assert page.texts("header h3") == ["lax"]
    assert drawn(page) == len(MEASURES)


def test_a_name_with_markup_stays_text(tmp_path):
    name = "</script><script>document.title = 'ran'</script><!-- <i>a</i> &amp; {data} {script}"
    page, _ = render(tmp_path, f"name: {json.dumps(name)}" + SHOP + LOAD)
    assert page.texts("h1") == [name]
    assert page.texts("title") == [f"{name} · tarpit"]
    assert page.select("i") == page.select("main script") == []
    assert drawn(page) == len(MEASURES)
