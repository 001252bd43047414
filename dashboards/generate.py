"""Writes the Grafana dashboards: `python dashboards/generate.py [FOLDER]`.

Across replicas, counts and rates add up, ages take the maximum, and histograms are merged before a quantile or a mean
is taken. What describes one process, such as its timers' lateness, stays per instance.
"""

import argparse
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import DataSourceRef, LegendDisplayMode, LegendPlacement
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    VariableOption,
    VariableRefresh,
    VariableSort,
)

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
PROCESS = 'job=~"$job", instance=~"$instance"'
PROXY = f'{PROCESS}, proxy=~"$proxy"'
# A status below 400, gRPC's OK, or a TCP exchange, which has no status.
GOOD = f'{PROXY}, outcome="forwarded", code=~"[123]..|OK|none"'
INJECTED_WAIT = f'{PROXY}, cause="injected"'
INJECTED_END = f'{PROXY}, outcome="injected"'
ROUTE = "proxy, route"
GUARD = "proxy, guard"


@dataclass(frozen=True)
class Panel:
    title: str
    description: str
    unit: str
    # PromQL by legend.
    queries: dict[str, str]


def legend(labels: str) -> str:
    return " ".join("{{" + label + "}}" for label in labels.split(", "))


def gauge(across: str, metric: str, by: str, where: str = PROXY) -> str:
    return f"{across} by ({by}) (tarpit_{metric}{{{where}}})"


def rate(metric: str, by: str, where: str = PROXY) -> str:
    return f"sum by ({by}) (rate(tarpit_{metric}{{{where}}}[$__rate_interval]))"


def quantile(share: float, histogram: str, by: str, where: str = PROXY) -> str:
    return f"histogram_quantile({share}, {rate(f'{histogram}_bucket', f'le, {by}', where)})"


def mean(histogram: str, by: str) -> str:
    return f"{rate(f'{histogram}_sum', by)} / ({rate(f'{histogram}_count', by)} > 0)"


def single(title: str, description: str, unit: str, labels: str, query: str) -> Panel:
    return Panel(title, description, unit, {legend(labels): query})


ENDED = rate("requests_total", ROUTE)
WAITING = rate("blocked_seconds_total", ROUTE)
# A route that has never succeeded has no such series, and must show 0 rather than nothing.
GOODPUT = f"({rate('requests_total', ROUTE, GOOD)} or 0 * {gauge('sum', 'in_flight', ROUTE)})"
FAULTED = (
    f"({rate('blocked_seconds_total', ROUTE, INJECTED_WAIT)} > 0 or {rate('requests_total', ROUTE, INJECTED_END)} > 0)"
)
ARMED = f"{gauge('sum', 'rule_armed', 'proxy, rule, fault')} > 0"

OVERVIEW = [
    single(
        "Traffic",
        "Exchanges that ended, per second. A stuck call is not counted until it ends.",
        "reqps",
        "proxy",
        rate("requests_total", "proxy"),
    ),
    single(
        "Outcomes",
        "How exchanges ended, per second. Forwarded includes the upstream's own error statuses.",
        "reqps",
        "proxy, outcome",
        rate("requests_total", "proxy, outcome"),
    ),
    Panel(
        "Mean latency, injected against real",
        "What callers saw, beside the time without injected and queued waits. "
        "The second covers only exchanges that were sent upstream.",
        "s",
        {
            "{{proxy}} caller": mean("request_duration_seconds", "proxy"),
            "{{proxy}} upstream": mean("upstream_duration_seconds", "proxy"),
        },
    ),
    Panel(
        "p99 latency, injected against real",
        "Estimated within a histogram bucket, from the exchanges that ended on all replicas.",
        "s",
        {
            "{{proxy}} caller": quantile(0.99, "request_duration_seconds", "proxy"),
            "{{proxy}} upstream": quantile(0.99, "upstream_duration_seconds", "proxy"),
        },
    ),
    single("Armed rules", "The number of replicas on which each rule can fire.", "short", "proxy, rule, fault", ARMED),
    single(
        "Faults",
        "Times that each fault took effect, per second.",
        "ops",
        "proxy, rule, fault",
        rate("faults_total", "proxy, rule, fault"),
    ),
    single(
        "Timer lateness, p99",
        "How late each tarpit's timers fire. When it rises, tarpit is short of CPU and delays are longer than asked.",
        "s",
        "instance",
        quantile(0.99, "timer_lateness_seconds", "job, instance", PROCESS),
    ),
    single(
        "Errors that no rule asked for",
        "Failed connects, handshakes and malformed messages, per second.",
        "ops",
        "proxy, cause",
        rate("connection_errors_total", "proxy, cause"),
    ),
    single(
        "Buffer in use",
        "Each tarpit's use of its --max-buffer.",
        "bytes",
        "instance",
        gauge("max", "buffered_bytes", "job, instance", PROCESS),
    ),
    single(
        "Replicas by configuration",
        "The number of replicas with each set of files in force. Replicas that agree make one line.",
        "short",
        "job, hash",
        gauge("sum", "config_info", "job, hash", PROCESS),
    ),
]

CASCADE = [
    single(
        "Calls waiting per hop",
        "The mean number of calls waiting at each proxy: threads, for a synchronous caller. "
        "A plateau is a full pool, and the hop that rises first is nearest to the cause.",
        "short",
        "proxy",
        rate("blocked_seconds_total", "proxy"),
    ),
    single(
        "Calls waiting by cause",
        "Waiting for an injected fault, for the upstream, or queued behind starve, a bulkhead or a retry's backoff.",
        "short",
        "proxy, cause",
        rate("blocked_seconds_total", "proxy, cause"),
    ),
    single(
        "Oldest stuck call",
        "The age of the oldest exchange on any replica. It keeps climbing until some timer ends the call.",
        "s",
        ROUTE,
        gauge("max", "oldest_in_flight_seconds", ROUTE),
    ),
    single(
        "In flight on the fullest replica",
        "The most exchanges in flight through one proxy of one replica. Compare it with the size of a caller's pool.",
        "short",
        "proxy",
        f"max by (proxy) ({gauge('sum', 'in_flight', 'job, instance, proxy')})",
    ),
    single(
        "Calls waiting on faulted routes",
        "Routes on which a fault held or ended a call, on any replica.",
        "short",
        ROUTE,
        f"{WAITING} and {FAULTED}",
    ),
    single(
        "Calls waiting on healthy routes",
        "Routes on which no fault held or ended a call at this proxy. A rise here is the cascade.",
        "short",
        ROUTE,
        f"{WAITING} unless {FAULTED}",
    ),
    single(
        "Goodput of faulted routes",
        "Good answers per second, on routes where a fault held or ended a call.",
        "reqps",
        ROUTE,
        f"{GOODPUT} and {FAULTED}",
    ),
    single(
        "Goodput of healthy routes",
        "Good answers per second on the other routes. One that falls depends on a faulted route, or shares its pool.",
        "reqps",
        ROUTE,
        f"{GOODPUT} unless {FAULTED}",
    ),
    Panel(
        "Stand-in pools",
        "Workers and queues of an experiment's stand-in services. Empty outside an experiment.",
        "short",
        {
            "{{service}} busy": gauge("sum", "service_busy_workers", "service", PROCESS),
            "{{service}} queued": gauge("sum", "service_queue_depth", "service", PROCESS),
        },
    ),
    single(
        "Experiment load",
        "What an experiment's own callers got, per second. Empty outside an experiment.",
        "reqps",
        "load, result",
        rate("load_requests_total", "load, result", PROCESS),
    ),
]

TIMERS = [
    single(
        "When callers give up",
        "The mean wait of callers who left: their real timeout. Different timeouts on one route are averaged.",
        "s",
        ROUTE,
        mean("caller_gave_up_seconds", ROUTE),
    ),
    single(
        "Callers giving up",
        "Callers who left before their answer, per second. Stuck calls with none here mean that no timer has fired.",
        "reqps",
        ROUTE,
        rate("caller_gave_up_seconds_count", ROUTE),
    ),
    single(
        "Guard actions",
        "Times that a guard stepped in, per second.",
        "ops",
        "proxy, guard, action",
        rate("guard_actions_total", "proxy, guard, action"),
    ),
    single(
        "Breakers",
        "The number of replicas on which each breaker is in each state.",
        "short",
        "proxy, guard, state",
        gauge("sum", "breaker_state", "proxy, guard, state"),
    ),
    single(
        "Goodput",
        "Exchanges forwarded per second with a status below 400, with gRPC's OK, or on TCP.",
        "reqps",
        ROUTE,
        GOODPUT,
    ),
    single(
        "Share of good answers",
        "Goodput as a share of the exchanges that ended. Calls that are still stuck are in neither.",
        "percentunit",
        ROUTE,
        f"{GOODPUT} / ({ENDED} > 0)",
    ),
]

SPOOL = [
    Panel(
        "Spool backlog",
        "Messages that wait to be delivered, those held for another upstream, and replies yet to be posted.",
        "short",
        {
            f"{legend(GUARD)} {word}": gauge("sum", f"spool_{metric}", GUARD)
            for word, metric in {
                "waiting": "depth",
                "stranded": "stranded_messages",
                "replies": "replies_waiting",
            }.items()
        },
    ),
    single(
        "Oldest spooled message",
        "The age of the oldest message that waits, on any replica.",
        "s",
        GUARD,
        gauge("max", "spool_oldest_age_seconds", GUARD),
    ),
    single(
        "Spool deliveries",
        "Tries per second, at messages and at their replies.",
        "ops",
        f"{GUARD}, result",
        rate("spool_deliveries_total", f"{GUARD}, result"),
    ),
    single(
        "Dead messages",
        "Those that ran out of tries or time. They stay until `tarpit spool` retries or purges them.",
        "short",
        GUARD,
        gauge("sum", "spool_dead_messages", GUARD),
    ),
]

# Each has its panels by row. The first row has no title.
DASHBOARDS = {
    "overview": ("Overview", {"": OVERVIEW}),
    "cascade": ("Starvation cascade", {"": CASCADE}),
    "timers": ("Timers and containment", {"": TIMERS, "Spool": SPOOL}),
}


def variable(name: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .datasource(SOURCE)
        .query(f"label_values({series}, {name})")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(VariableOption(text="All", value="$__all"))
    )


def chart(number: int, panel: Panel) -> timeseries.Panel:
    built = (
        timeseries.Panel()
        .id(number)
        .title(panel.title)
        .description(panel.description)
        .datasource(SOURCE)
        .unit(panel.unit)
        .min(0)
        .span(12)
        .height(8)
        .legend(
            common.VizLegendOptions()
            .show_legend(True)
            .display_mode(LegendDisplayMode.LIST)
            .placement(LegendPlacement.BOTTOM)
        )
    )
    for letter, (name, query) in zip(ascii_uppercase, panel.queries.items(), strict=False):
        built.with_target(prometheus.Dataquery().ref_id(letter).expr(query).legend_format(name).range())
    return built


def board(name: str, title: str, rows: dict[str, list[Panel]]) -> dashboard.Dashboard:
    built = (
        dashboard.Dashboard(f"tarpit: {title}")
        .uid(f"tarpit-{name}")
        .tags(["tarpit"])
        .time("now-15m", "now")
        .refresh("5s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .link(
            dashboard.DashboardLink("tarpit")
            .type(DashboardLinkType.DASHBOARDS)
            .tags(["tarpit"])
            .include_vars(True)
            .keep_time(True)
        )
        .with_variable(dashboard.DatasourceVariable("datasource").label("data source").type("prometheus"))
        .with_variable(variable("job", "tarpit_buffered_bytes"))
        .with_variable(variable("instance", 'tarpit_buffered_bytes{job=~"$job"}'))
        .with_variable(variable("proxy", f"tarpit_connections_open{{{PROCESS}}}"))
        .annotation(
            dashboard.AnnotationQuery()
            .name("Armed rules")
            .datasource(SOURCE)
            .icon_color("red")
            .expr(ARMED)
            .step("5s")
            .title_format("{{rule}}")
            .text_format("{{fault}} on {{proxy}}")
            .tag_keys("proxy,fault")
        )
    )
    numbers = count(1)
    for heading, panels in rows.items():
        if heading:
            built.with_row(dashboard.Row(heading).id(next(numbers)))
        for panel in panels:
            built.with_panel(chart(next(numbers), panel))
    return built


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes the Grafana dashboards.")
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parent / "grafana")
    folder: Path = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    encoder = JSONEncoder(sort_keys=True, indent=2)
    for name, (title, rows) in DASHBOARDS.items():
        (folder / f"{name}.json").write_text(encoder.encode(board(name, title, rows).build()) + "\n")


if __name__ == "__main__":
    main()
