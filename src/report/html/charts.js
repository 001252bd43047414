// What the report and the live page share. Users' text only ever becomes text nodes.
/* exported COLOURS, plain, perSecond, time, drawings, element, heading, chart, highest, table, sentence, findingList */
"use strict";

/**
 * @typedef {{ name: string, start: number, end: number, faults: string[], guards: string[] }} Phase
 * @typedef {{ label: string, colour: string, values: (number | null)[] }} Line
 * @typedef {{ text: string }} Finding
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
 *   labels?: string[], start?: number }} options
 * @returns {HTMLElement & { redraw: (xs: number[], lines: Line[]) => void }}
 */
function chart(xs, lines, { top, show, whole, phases = [], end = 1, labels, start = 0 }) {
  /** @type {import("uplot") | undefined} */
  let plot;
  const readout = element("div", "readout");
  const holder = element("div", "chart", readout);
  const axis = { font: FONT, stroke: "#5b6575", ticks: { show: false }, grid: { stroke: "#0000000f", width: 1 } };
  const size = () => ({ width: holder.clientWidth, height: labels ? 260 : 170 });
  /** A value between two gaps has no line to show it. @param {Line} line */
  const points = ({ colour }, /** @type {number} */ index) => {
    const alone = () => {
      const { values } = lines[index];
      return [...values.keys()].filter((at) => (values[at - 1] ?? values[at + 1] ?? null) === null);
    };
    return { show: Boolean(labels), filter: labels ? null : alone, size: labels ? 7 : 4, fill: colour };
  };
  drawings.push(() => {
    plot = new uPlot(
      {
        ...size(),
        padding: [18, 18, 0, 0],
        legend: { show: false },
        cursor: { y: false, drag: { x: false, y: false }, sync: { key: labels ? "sweep" : "time" } },
        scales: {
          x: { time: false, range: labels ? [-0.4, xs.length - 0.6] : [start, Math.max(end, start + 0.001)] },
          y: { range: () => [0, top > 0 ? top * 1.08 : 1] },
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
            points: points(line, at),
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
    new ResizeObserver(() => plot?.setSize(size())).observe(holder);
  });
  /** @type {(xs: number[], lines: Line[]) => void} */
  const redraw = (newXs, newLines) => {
    [xs, lines, top] = [newXs, newLines, highest(newLines.map((line) => line.values))];
    plot?.setData([xs, ...lines.map((line) => line.values)]);
  };
  return Object.assign(holder, { redraw });
}

/** @param {(number | null)[][]} lists */
const highest = (lists) => lists.flat().reduce((/** @type {number} */ most, value) => Math.max(most, value ?? 0), 0);

/**
 * Cells from `numbersFrom` on are aligned right. The first `grouped` cells are left out where they repeat.
 * @param {(string | HTMLElement)[][]} rows
 * @param {number} numbersFrom
 * @param {number} grouped
 */
function table([header, ...rows], numbersFrom, grouped) {
  /** @type {(tag: string, cells: (string | HTMLElement)[]) => HTMLElement[]} */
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

/** Names stand between backticks. @param {string} text */
const sentence = (text) =>
  element("p", "", ...text.split("`").map((part, at) => (at % 2 ? element("b", "", part) : part)));

/** @param {Finding[]} findings */
const findingList = (findings) =>
  element("ul", "findings", ...findings.map(({ text }) => element("li", "", sentence(text))));
