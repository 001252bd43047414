// Builds the report from the JSON in the page. Users' text only ever becomes text nodes.
"use strict";

/**
 * @typedef {{ name: string, start: number, end: number, faults: string[], guards: string[] }} Phase
 * @typedef {{ subject: string, name: string, measure: string, values: (number | null)[] }} Series
 * @typedef {{ name: string, phases: Phase[], times: number[], series: Series[] }} Variant
 * @typedef {{ variable: string, phase: string, variants: string[], throughput: number[], goodput: number[],
 *   wrongly_aborted: number[] }} Sweep
 * @typedef {{ variant: string, expected: string, measured: string, status: string }} Check
 * @typedef {{ name: string, seed: string, started: string, version: string, status: string, verdict: string[],
 *   problems: string[], checks: Check[], sweep: Sweep | null, tables: [string, string[][]][], variants: Variant[] }} Data
 * @typedef {{ label: string, colour: string, values: (number | null)[] }} Line
 * @typedef {{ title: string, note: string, subject: string, measure: string, show: (value: number) => string,
 *   whole?: boolean }} Measure
 */

// The Okabe-Ito colours, which readers with colour blindness can tell apart.
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"];
const FONT = "12px system-ui, sans-serif";
// Steps for an axis that counts: there is no half worker.
const WHOLE = Array.from({ length: 10 }, (_, power) => [1, 2, 5].map((digit) => digit * 10 ** power)).flat();

/** @param {number} value */
const plain = (value) => Number(value.toPrecision(3)).toLocaleString("en", { maximumFractionDigits: 6 });
/** @param {number} value */
const perSecond = (value) => `${plain(value)}/s`;
/** @param {number} ms */
const time = (ms) => (ms >= 1000 ? `${plain(ms / 1000)} s` : `${plain(ms)} ms`);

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
  { title: "Watched", note: "the services' own metrics", subject: "watch", measure: "value", show: plain },
];

/** Charts are drawn once the page is laid out, since they need its widths. @type {(() => void)[]} */
const drawings = [];

/**
 * @param {string} tag
 * @param {string} className
 * @param {...(Node | string)} children
 */
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

/**
 * @param {string} title
 * @param {string} note
 * @param {{ label: string, colour: string }[]} lines
 */
function heading(title, note, lines) {
  const keys = lines.map(({ label, colour }) => {
    const key = element("span", "key", label);
    key.style.setProperty("--colour", colour);
    return key;
  });
  return element("div", "measure", element("h3", "", title), element("span", "note", note), ...keys);
}

/**
 * @param {import("uplot")} plot
 * @param {Phase[]} phases
 */
function shadePhases({ ctx, bbox, valToPos }, phases) {
  /** A name that does not fit is left out, since a squeezed one cannot be read. */
  const label = (/** @type {string} */ name, /** @type {number} */ left, /** @type {number} */ right) => {
    if (ctx.measureText(name).width * 0.7 > right - left) return;
    ctx.fillStyle = "#5b6575";
    ctx.fillText(name, (left + right) / 2, bbox.top - 2 * devicePixelRatio, right - left);
  };
  ctx.save();
  ctx.font = `${11 * devicePixelRatio}px system-ui, sans-serif`;
  ctx.textAlign = "center";
  ctx.textBaseline = "bottom";
  phases.forEach((phase, index) => {
    const [left, right] = [valToPos(phase.start, "x", true), valToPos(phase.end, "x", true)];
    ctx.fillStyle = phase.faults.length > 0 ? "#fdeae6" : index % 2 === 0 ? "#fafbfc" : "#f0f2f5";
    ctx.fillRect(left, bbox.top, right - left, bbox.height);
    ctx.fillStyle = "#b4bbc7";
    if (index > 0) ctx.fillRect(Math.round(left), bbox.top, devicePixelRatio, bbox.height);
    label(phase.name, left, right);
  });
  const last = phases.at(-1);
  if (last) label("not run", valToPos(last.end, "x", true), bbox.left + bbox.width);
  ctx.restore();
}

/**
 * Whether a line would hide much of one that is drawn before it, on a scale up to `top`. Idling near zero does
 * not count.
 * @param {Line} line
 * @param {Line[]} earlier
 * @param {number} top
 */
function hides({ values }, earlier, top) {
  return earlier.some((other) => {
    const together = values.filter(
      (value, at) => value && value > top / 20 && Math.abs(value - (other.values[at] ?? NaN)) < top / 100,
    );
    return together.length > values.length / 4;
  });
}

/**
 * @param {number[]} xs
 * @param {Line[]} lines
 * @param {{ top: number, show: (value: number) => string, whole?: boolean, phases?: Phase[], end?: number,
 *   labels?: string[] }} options
 */
function chart(xs, lines, { top, show, whole, phases = [], end, labels }) {
  const readout = element("div", "readout");
  const holder = element("div", "chart", readout);
  const axis = { font: FONT, stroke: "#5b6575", ticks: { show: false }, grid: { stroke: "#0000000f", width: 1 } };
  const size = () => ({ width: holder.clientWidth, height: labels ? 260 : 170 });
  /** A value between two gaps has no line to show it. @param {Line} line */
  const points = ({ colour, values }) => {
    const alone = [...values.keys()].filter((at) => (values[at - 1] ?? values[at + 1] ?? null) === null);
    return { show: Boolean(labels), filter: labels ? null : alone, size: labels ? 7 : 4, fill: colour };
  };
  drawings.push(() => {
    const plot = new uPlot(
      {
        ...size(),
        padding: [18, 18, 0, 0],
        legend: { show: false },
        cursor: { y: false, drag: { x: false, y: false }, sync: { key: labels ? "sweep" : "time" } },
        scales: {
          x: { time: false, range: labels ? [-0.4, xs.length - 0.6] : [0, end || 1] },
          y: { range: [0, top > 0 ? top * 1.08 : 1] },
        },
        axes: [
          labels
            ? {
                ...axis,
                size: 30,
                incrs: WHOLE,
                values: (_, at) => at.map((x) => labels[x] ?? ""),
              }
            : { ...axis, size: 26, values: (_, at) => at.map((x) => `${plain(x)} s`) },
          { ...axis, size: 62, space: 28, ...(whole && { incrs: WHOLE }), values: (_, at) => at.map(show) },
        ],
        series: [
          {},
          ...lines.map((line, at) => ({
            stroke: line.colour,
            width: 2,
            dash: !labels && hides(line, lines.slice(0, at), top) ? [5 * devicePixelRatio, 5 * devicePixelRatio] : [],
            points: points(line),
          })),
        ],
        hooks: {
          drawClear: [(drawn) => shadePhases(drawn, phases)],
          setCursor: [
            ({ cursor: { idx } }) => {
              const shown = lines.flatMap(({ label, values }) => {
                const value = values[idx ?? -1];
                return typeof value === "number" ? [`${label}  ${show(value)}`] : [];
              });
              readout.textContent = shown.join("\n");
            },
          ],
        },
      },
      [xs, ...lines.map((line) => line.values)],
      holder,
    );
    new ResizeObserver(() => plot.setSize(size())).observe(holder);
  });
  return holder;
}

/** @param {(number | null)[][]} lists */
const highest = (lists) => lists.flat().reduce((/** @type {number} */ most, value) => Math.max(most, value ?? 0), 0);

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

/**
 * Cells from `numbersFrom` on are aligned right. The first `grouped` cells are left out where they repeat.
 * @param {string[][]} rows
 * @param {number} numbersFrom
 * @param {number} grouped
 */
function table([header, ...rows], numbersFrom, grouped) {
  /** @type {(tag: string, cells: string[]) => HTMLElement[]} */
  const cellsOf = (tag, cells) =>
    cells.map((cell, column) => element(tag, column >= numbersFrom ? "number" : "", cell));
  const lines = rows.map((row, at) => {
    const repeats = Math.min(
      grouped,
      row.findIndex((cell, column) => cell !== rows[at - 1]?.[column]),
    );
    const cells = row.map((cell, column) => (column < repeats ? "" : cell));
    return element("tr", repeats < Math.max(grouped, 1) ? "first" : "", ...cellsOf("td", cells));
  });
  return element("div", "scroll", element("table", "", element("tr", "", ...cellsOf("th", header)), ...lines));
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

/** Names stand between backticks. @param {string} text */
const sentence = (text) =>
  element("p", "", ...text.split("`").map((part, at) => (at % 2 ? element("b", "", part) : part)));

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
  return [
    element("h1", "", data.name),
    element("p", "note", `${data.started} · seed ${data.seed} · tarpit ${data.version}`),
    element(
      "div",
      `verdict ${data.status}`,
      element("p", "", element("strong", "", data.verdict.at(-1) ?? "")),
      ...story,
    ),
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
drawings.forEach((draw) => draw());
