// Builds the report from the JSON in the page.
/* global COLOURS, plain, perSecond, time, drawings, element, heading, chart, highest, table, sentence, findingList */
"use strict";

/**
 * @typedef {{ subject: string, name: string, measure: string, values: (number | null)[] }} Series
 * @typedef {{ name: string, phases: Phase[], times: number[], series: Series[], findings: Finding[] }} Variant
 * @typedef {{ variable: string, phase: string, variants: string[], throughput: number[], goodput: number[],
 *   wrongly_aborted: number[] }} Sweep
 * @typedef {{ variant: string, expected: string, measured: string, status: string }} Check
 * @typedef {{ name: string, seed: string, started: string, version: string, status: string, verdict: string[],
 *   problems: string[], checks: Check[], sweep: Sweep | null, tables: [string, string[][]][], variants: Variant[] }} Data
 * @typedef {{ title: string, note: string, subject: string, measure: string, show: (value: number) => string,
 *   whole?: boolean }} Measure
 */

/** @type {Measure[]} */
const MEASURES = [
  { title: "Goodput", note: "successes per second", subject: "load", measure: "goodput", show: perSecond },
  {
    title: "Goodput",
    note: "good answers per second, by proxy",
    subject: "proxy",
    measure: "goodput",
    show: perSecond,
  },
  { title: "Latency", note: "99th percentile of successes and timeouts", subject: "load", measure: "p99", show: time },
  { title: "Calls in flight", note: "at each proxy", subject: "proxy", measure: "in_flight", show: plain, whole: true },
  { title: "Busy workers", note: "in each service", subject: "service", measure: "busy", show: plain, whole: true },
  {
    title: "Queue depth",
    note: "requests waiting for a worker",
    subject: "service",
    measure: "queue",
    show: plain,
    whole: true,
  },
  { title: "Backlog", note: "messages in each spool", subject: "guard", measure: "backlog", show: plain, whole: true },
  { title: "Watched", note: "the services' own metrics", subject: "watch", measure: "value", show: plain },
];

/**
 * @param {number} columns
 * @param {HTMLElement[]} cells
 */
function grid(columns, cells) {
  const made = element("div", "variants", ...cells);
  made.style.setProperty("--columns", String(columns));
  return made;
}

/** @param {Sweep} sweep */
function sweepCharts(sweep) {
  const xs = sweep.variants.map((_, index) => index);
  const labels = sweep.variants.map((name) => name.replace(`${sweep.variable}=`, ""));
  const rates = [
    { label: "throughput", colour: COLOURS[5], values: sweep.throughput },
    { label: "goodput", colour: COLOURS[0], values: sweep.goodput },
  ];
  const aborted = [{ label: "wrongly aborted", colour: COLOURS[1], values: sweep.wrongly_aborted }];
  /** @type {(title: string, note: string, lines: Line[], show: (value: number) => string) => HTMLElement} */
  const half = (title, note, lines, show) => {
    const top = highest(lines.map((line) => line.values));
    return element(
      "div",
      "",
      heading(title, note, lines.length > 1 ? lines : []),
      chart(xs, lines, { top, show, labels }),
    );
  };
  return grid(2, [
    half("Calls that ended", `during ${sweep.phase}`, rates, perSecond),
    half("Wrongly aborted", "given up on, although no hang held them", aborted, (share) => `${plain(share * 100)}%`),
  ]);
}

/**
 * A variant's faults or guards, each once, with its phases unless it was in force in all of them.
 * @param {Variant} variant
 * @param {"faults" | "guards"} kind
 */
function inForce({ phases }, kind) {
  return [...new Set(phases.flatMap((phase) => phase[kind]))].map((text) => {
    const during = phases.filter((phase) => phase[kind].includes(text)).map((phase) => phase.name);
    return during.length === phases.length ? text : `${text}, during ${during.join(", ")}`;
  });
}

/** @param {Variant} variant */
function variantHeader(variant) {
  const note = (/** @type {string} */ text) => element("p", "note", text);
  const faults = inForce(variant, "faults").map((fault) => `Fault: ${fault}`);
  const guards = inForce(variant, "guards").map((guard) => `Guard: ${guard}`);
  const notes = [...faults, ...(guards.length > 0 ? guards : ["No guard"])].map(note);
  return element("header", "", element("h3", "", variant.name), ...notes);
}

/**
 * A column for each variant and a row for each measure. A row has one scale and one time axis, so that its charts
 * can be compared even if the run was cut short.
 * @param {Variant[]} all
 */
function timeCharts(all) {
  const hasLoad = all.some((variant) => variant.series.some((series) => series.subject === "load"));
  /** @type {(variant: Variant, wanted: Measure) => Series[]} */
  const seriesOf = (variant, wanted) =>
    variant.series.filter((s) => s.subject === wanted.subject && s.measure === wanted.measure);
  const measures = MEASURES.filter((measure) => all.some((variant) => seriesOf(variant, measure).length > 0)).filter(
    ({ subject, measure }) => !(hasLoad && subject === "proxy" && measure === "goodput"),
  );
  // A service and its proxy share a name, and so a colour.
  const names = [...new Set(all.flatMap((variant) => variant.series.map((series) => series.name)))];
  /** @param {string} label */
  const keyed = (label) => ({ label, colour: COLOURS[names.indexOf(label) % COLOURS.length] });

  const end = highest(all.map((variant) => variant.phases.map((phase) => phase.end)));
  const columns = all.length === 4 ? 2 : Math.min(all.length, 3);
  const groups = Array.from({ length: Math.ceil(all.length / columns) }, (_, n) =>
    all.slice(n * columns, (n + 1) * columns),
  );
  return groups.map((variants) => {
    const rows = measures.flatMap((measure) => {
      const everywhere = all.flatMap((variant) => seriesOf(variant, measure));
      const top = highest(everywhere.map((series) => series.values));
      const charts = variants.map((variant) => {
        const lines = seriesOf(variant, measure).map(({ name, values }) => ({ ...keyed(name), values }));
        return chart(variant.times, lines, {
          top,
          show: measure.show,
          whole: measure.whole,
          phases: variant.phases,
          end,
        });
      });
      return [
        heading(
          measure.title,
          measure.note,
          names.filter((name) => everywhere.some((series) => series.name === name)).map(keyed),
        ),
        ...charts,
      ];
    });
    return grid(columns, [...variants.map(variantHeader), ...rows]);
  });
}

/** @param {Check[]} checks */
function expectations(checks) {
  /** @type {Record<string, string>} */
  const marks = { passed: "held", failed: "failed", invalid: "no data" };
  const rows = checks.map(({ status, variant, expected, measured }) => [marks[status], variant, expected, measured]);
  const made = table([["", "variant", "expected", "measured"], ...rows], 3, 0);
  made.querySelectorAll("td:first-child").forEach((cell, at) => cell.classList.add("mark", checks[at].status));
  return made;
}

/** @param {Data} data */
function build(data) {
  const section = (/** @type {string} */ title) => element("h2", "", title);
  const story = [...data.problems, ...data.verdict.slice(0, -1)].map(sentence);
  // Without a built-in load, what callers saw is in the proxies' table.
  const lead =
    data.tables.find(([subject]) => subject === "load") ?? data.tables.find(([subject]) => subject === "proxy");
  const tables = lead ? [lead, ...data.tables.filter((other) => other !== lead)] : data.tables;
  const shading = element("p", "note", "Phases with a fault are shaded red. A line is dashed if it lies on another.");
  const [first, ...others] = tables.map(([subject, rows]) => ({ subject, made: table(rows, 3, 2) }));
  const findings = data.variants
    .filter((variant) => variant.findings.length > 0)
    .flatMap(({ name, findings }) => [
      ...(data.variants.length > 1 ? [element("h3", "", `With ${name}`)] : []),
      findingList(findings),
    ]);
  return [
    element("h1", "", data.name),
    element("p", "note", `${data.started} · seed ${data.seed} · tarpit ${data.version}`),
    element(
      "div",
      `verdict ${data.status}`,
      element("p", "", element("strong", "", data.verdict.at(-1) ?? "")),
      ...story,
    ),
    ...(findings.length > 0 ? [section("Findings"), ...findings] : []),
    ...(data.sweep ? [section(`Sweep of ${data.sweep.variable}`), sweepCharts(data.sweep)] : []),
    ...(data.variants.length > 0 ? [section("Over time"), shading, ...timeCharts(data.variants)] : []),
    ...(data.checks.length > 0 ? [section("Expectations"), expectations(data.checks)] : []),
    ...(first ? [section("By phase"), first.made] : []),
    ...others.map(({ subject, made }) => element("details", "", element("summary", "", `By ${subject}`), made)),
  ];
}

/** @type {Data} */
const report = JSON.parse(document.getElementById("data")?.textContent ?? "");
document.title = `${report.name} · tarpit`;
document.querySelector("main")?.append(...build(report));
drawings.splice(0).forEach((draw) => draw());
