// The live page: asks the API once a second, and draws what has changed since the last answer.
/* global COLOURS, plain, perSecond, time, drawings, element, heading, chart, table, findingList */
"use strict";

/**
 * @typedef {{ count: number, seconds: number }} Sum
 * @typedef {{ name: string, description: string, armed: boolean, matched: number, fired: number, active: number,
 *   expires_in_seconds: number | null }} Rule
 * @typedef {{ name: string, listen: string | null, upstream: string, intercept?: { patterns: string },
 *   in_flight: number, stuck: number,
 *   oldest_in_flight_seconds: number, requests: Record<string, number>, latency: Sum, upstream_latency: Sum,
 *   rules: Rule[], guards: { description: string }[] }} ProxyStatus
 * @typedef {(now: ProxyStatus, before: ProxyStatus, seconds: number) => number | null} Reading
 */

const HISTORY_SECONDS = 120;
const MAX_CHARTED = 12;
const MAX_RULES_SHOWN = 200;

/** An example of each fault's value, and what it means. @type {Record<string, [string, string]>} */
const FAULTS = {
  delay: ["200ms", "by"],
  hang: ["request", "at"],
  reset: ["request", "at"],
  close: ["response", "at"],
  respond: ["503", "status"],
  throttle: ["64KiB/s", "rate"],
  drip: ["1s", "gap per byte"],
  corrupt: ["body", "what"],
  starve: ["8", "workers"],
  outage: ["refuse", "how"],
};

/** @type {(outcome: string) => Reading} */
const rateOf = (outcome) => (now, before, seconds) =>
  Math.max(now.requests[outcome] - before.requests[outcome], 0) / seconds;

/** @type {(key: "latency" | "upstream_latency") => Reading} */
const meanOf = (key) => (now, before) => {
  const count = now[key].count - before[key].count;
  return count > 0 ? (1000 * (now[key].seconds - before[key].seconds)) / count : null;
};

/** @type {{ title: string, show: (value: number) => string, whole?: boolean, lines: Record<string, Reading> }[]} */
const CHARTS = [
  {
    title: "Traffic",
    show: perSecond,
    lines: {
      forwarded: rateOf("forwarded"),
      injected: rateOf("injected"),
      guarded: rateOf("guarded"),
      "upstream error": rateOf("upstream_error"),
      abandoned: rateOf("abandoned"),
    },
  },
  {
    title: "Calls waiting",
    show: plain,
    whole: true,
    lines: { "in flight": (now) => now.in_flight, "stuck over 1 s": (now) => now.stuck },
  },
  {
    title: "Mean latency",
    show: time,
    lines: { "without faults": meanOf("upstream_latency"), "as callers saw it": meanOf("latency") },
  },
];

/** @type {(name: string, type: string, example: string) => HTMLInputElement} */
const input = (name, type, placeholder) => Object.assign(document.createElement("input"), { name, type, placeholder });

/** @type {(name: string, options: string[]) => HTMLSelectElement} */
function select(name, options) {
  const made = Object.assign(document.createElement("select"), { name });
  made.append(...options.map((option) => new Option(option, option)));
  return made;
}

/** @type {(caption: Node | string, field: HTMLElement) => HTMLElement} */
const labelled = (caption, field) => element("label", "", element("span", "note", caption), field);

/** @type {(className: string, onSubmit: () => void, ...children: HTMLElement[]) => HTMLElement} */
function form(className, onSubmit, ...children) {
  const made = element("form", className, ...children);
  made.addEventListener("submit", (event) => {
    event.preventDefault();
    onSubmit();
  });
  return made;
}

const problem = element("p", "verdict failed problem");
const outcome = element("p", "outcome");
const findings = element("div", "");
const rules = element("div", "rules");
const cards = element("div", "");
const unshown = element("p", "note");
const fields = {
  proxy: select("proxy", []),
  fault: select("fault", Object.keys(FAULTS)),
  value: input("value", "text", ""),
  path: input("path", "text", "any"),
  chance: input("chance", "text", "100%"),
  lease: input("lease", "text", "5m"),
  token: input("token", "password", ""),
  filter: input("filter", "search", "any"),
};
const valueCaption = document.createTextNode("");

/** @type {(...segments: string[]) => string} */
const pathOf = (...segments) => ["api", ...segments.map(encodeURIComponent)].join("/");

/** @type {(method: string, path: string, body?: object) => Promise<any>} */
async function call(method, path, body) {
  const token = sessionStorage.getItem("token");
  const answer = await fetch(path, {
    method,
    headers: token ? { authorization: `Bearer ${token}` } : {},
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(5000),
  });
  signIn.hidden = answer.status !== 401;
  const json = await answer.json();
  if (!answer.ok) throw new Error(json.error);
  return json;
}

/** @type {number | undefined} */
let fading;

/** Makes a change, and says what came of it. @param {() => Promise<string>} change */
async function act(change) {
  clearTimeout(fading);
  try {
    outcome.textContent = await change();
    outcome.className = "outcome passed";
    fading = setTimeout(() => outcome.replaceChildren(), 10_000);
  } catch (error) {
    outcome.textContent = `Not done: ${error instanceof Error ? error.message : error}`;
    outcome.className = "outcome failed";
  }
  await refresh();
}

async function inject() {
  const [proxy, fault] = [fields.proxy.value, fields.fault.value];
  const [value, path, chance, lease] = [fields.value, fields.path, fields.chance, fields.lease].map((field) =>
    field.value.trim(),
  );
  const rule = {
    [fault]: fault === "drip" ? { size: "1B", gap: value } : value,
    ...(path && { match: { path } }),
    ...(chance && { chance }),
  };
  const query = new URLSearchParams(lease ? { lease } : {});
  const armed = await call("POST", `${pathOf("proxies", proxy, "rules")}?${query}`, rule);
  return `Armed on ${proxy}: ${armed.description}.`;
}

async function clearAll() {
  const { lifted } = await call("DELETE", pathOf("rules"));
  return lifted.length > 0
    ? `Lifted ${lifted.length === 1 ? "1 rule" : `${lifted.length} rules`}.`
    : "No rule was armed.";
}

function suggestValue() {
  [fields.value.value, valueCaption.data] = FAULTS[fields.fault.value];
}

/** @param {number | null} seconds */
function timeLeft(seconds) {
  if (seconds === null) return "no end";
  const whole = Math.ceil(seconds);
  return `${Math.floor(whole / 60)}:${String(whole % 60).padStart(2, "0")}`;
}

/** @param {ProxyStatus[]} proxies */
function ruleTable(proxies) {
  const rows = proxies.flatMap(({ name: proxy, rules }) =>
    rules.map(({ name, description, armed, matched, fired, active, expires_in_seconds }) => [
      ...[proxy, name, description, armed ? "armed" : "off for now"],
      ...[matched, fired, active].map(String),
      timeLeft(expires_in_seconds),
    ]),
  );
  if (rows.length === 0) return [element("p", "note", "No rule is armed.")];
  const header = ["proxy", "rule", "fault", "state", "matched", "fired", "active", "time left"];
  const more = rows.length > MAX_RULES_SHOWN ? `And ${rows.length - MAX_RULES_SHOWN} more.` : "";
  return [table([header, ...rows.slice(0, MAX_RULES_SHOWN)], 4, 0), element("p", "note", more)];
}

/** One proxy's heading and charts. Returns them, and a function that takes in a new status. */
function card(/** @type {string} */ name) {
  const note = element("p", "note");
  /** @type {number[]} */
  const times = [];
  const charts = CHARTS.map(({ title, show, whole, lines: readings }) => {
    /** @type {(Line & { read: Reading })[]} */
    const lines = Object.entries(readings).map(([label, read], at) => ({
      label,
      colour: COLOURS[at],
      values: [],
      read,
    }));
    const drawn = chart([], lines, { top: 0, show, whole, start: -HISTORY_SECONDS, end: 0 });
    return { lines, drawn, whole: element("div", "", heading(title, "", lines), drawn) };
  });
  /** @type {{ status: ProxyStatus, at: number } | undefined} */
  let last;
  /** @type {(status: ProxyStatus, at: number) => void} */
  const update = (status, at) => {
    const oldest = status.stuck > 0 ? [`oldest call ${time(status.oldest_in_flight_seconds * 1000)}`] : [];
    const guards = status.guards.map((guard) => guard.description);
    const path = status.intercept ? `intercepts ${status.intercept.patterns}` : `${status.listen} → ${status.upstream}`;
    note.textContent = [path, ...guards, ...oldest].join(" · ");
    // An answer that follows a click comes too soon to give a rate.
    if (last && at - last.at < 0.5) return;
    const before = last;
    last = { status, at };
    if (!before) return;
    times.push(at);
    const old = times.splice(0, times.filter((then) => then < at - HISTORY_SECONDS).length).length;
    for (const { lines, drawn } of charts) {
      for (const { values, read } of lines) {
        values.push(read(status, before.status, at - before.at));
        values.splice(0, old);
      }
      drawn.redraw(
        times.map((then) => then - at),
        lines,
      );
    }
  };
  const row = element("div", "charts", ...charts.map(({ whole }) => whole));
  return { whole: element("section", "proxy", element("h2", "", name), note, row), update };
}

/** @type {Map<string, ReturnType<typeof card>>} */
let shown = new Map();

/** @param {ProxyStatus[]} proxies */
function showProxies(proxies) {
  const names = proxies.map((proxy) => proxy.name);
  if (String(names) !== String([...fields.proxy.options].map((option) => option.value))) {
    const chosen = fields.proxy.value;
    fields.proxy.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  }
  const matching = proxies.filter((proxy) => proxy.name.includes(fields.filter.value.trim()));
  const charted = matching.slice(0, MAX_CHARTED);
  if (String(charted.map((proxy) => proxy.name)) !== String([...shown.keys()])) {
    shown = new Map(charted.map(({ name }) => [name, shown.get(name) ?? card(name)]));
    cards.replaceChildren(...[...shown.values()].map(({ whole }) => whole));
    drawings.splice(0).forEach((draw) => draw());
  }
  charted.forEach((proxy) => shown.get(proxy.name)?.update(proxy, performance.now() / 1000));
  filter.hidden = proxies.length <= MAX_CHARTED && !fields.filter.value;
  const hidden = proxies.length - charted.length;
  unshown.textContent = hidden > 0 ? `${hidden} more are not charted.` : names.length > 0 ? "" : "No proxy is running.";
}

async function refresh() {
  try {
    /** @type {{ proxies: ProxyStatus[], findings: Finding[] }} */
    const overview = await call("GET", pathOf("proxies"));
    showProxies(overview.proxies);
    rules.replaceChildren(...ruleTable(overview.proxies));
    const hasFindings = overview.findings.length > 0;
    findings.replaceChildren(...(hasFindings ? [element("h2", "", "Findings"), findingList(overview.findings)] : []));
    problem.textContent = "";
  } catch (error) {
    const cause = error instanceof Error ? error.message : error;
    problem.textContent = signIn.hidden ? `tarpit does not answer, so this page is out of date: ${cause}` : "";
  }
}

async function follow() {
  await refresh();
  setTimeout(follow, 1000);
}

const signIn = form(
  "sign-in",
  () => {
    sessionStorage.setItem("token", fields.token.value.trim());
    fields.token.value = "";
    act(() => call("GET", pathOf("proxies")).then(() => ""));
  },
  labelled("This tarpit needs its admin token", fields.token),
  element("button", "", "Sign in"),
);
const filter = labelled("Chart the proxies whose name has", fields.filter);
signIn.hidden = filter.hidden = true;
fields.fault.addEventListener("change", suggestValue);
suggestValue();
document.title = `tarpit · ${location.host}`;
document.querySelector("main")?.append(
  element(
    "div",
    "top",
    element("h1", "", "tarpit"),
    form("clear", () => act(clearAll), element("button", "danger", "Clear all faults")),
  ),
  problem,
  signIn,
  form(
    "inject",
    () => act(inject),
    labelled("proxy", fields.proxy),
    labelled("fault", fields.fault),
    labelled(valueCaption, fields.value),
    labelled("path", fields.path),
    labelled("chance", fields.chance),
    labelled("for", fields.lease),
    element("button", "", "Inject"),
  ),
  outcome,
  rules,
  findings,
  filter,
  cards,
  unshown,
);
follow();
