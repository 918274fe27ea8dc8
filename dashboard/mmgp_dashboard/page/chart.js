// VRAM, RAM and the events, over one axis of time.
import { $, color, legend } from "./dom.js";
import { dateOf, GIB } from "./format.js";
import { ramParts, vramParts } from "./parts.js";
import { forPlotly, layout, PLOT_CONFIG } from "./plots.js";

export const MARGIN = { l: 56, r: 12, t: 4, b: 38 };
const LIMIT_SHOWN_WITHIN = 3; // A limit that is far above the job would flatten it.

/** @typedef {{name: string, fill: string, bytes: number[], line?: Partial<Plotly.ScatterLine>}} Curve */

// A sample's peak was reached at some time since the sample before.
/** @type {Partial<Plotly.ScatterLine>} */
const PEAK = { width: 1, shape: "vh" };

/**
 * @param {Scene} scene
 * @param {Series} series
 * @param {Times | null} at
 */
export function drawChart(scene, series, at) {
  /** @type {(seconds: number) => Date} */
  const date = (seconds) => dateOf(scene.process, seconds);
  const times = series.samples.map((sample) => date(sample.t));
  const [vram, ram] = [vramCurves(scene, series), ramCurves(series)].map((curves) =>
    curves.filter((curve) => curve.bytes.some((each) => each > 0)),
  );
  legend(
    $("vram-legend"),
    vram.map((curve) => [curve.name, curve.fill]),
  );
  legend(
    $("ram-legend"),
    ram.map((curve) => [curve.name, curve.fill]),
  );
  const traces = [
    ...vram.map((curve) => traceOf(curve, times, "y")),
    ...ram.map((curve) => traceOf(curve, times, "y2")),
    eventsTrace(series.events, date),
  ];
  /** @type {(text: string, domain: number[]) => Partial<Plotly.LayoutAxis>} */
  const axis = (text, domain) => ({
    domain,
    title: { text, font: { size: 12 } },
    rangemode: "tozero",
    fixedrange: true,
    gridcolor: color("line"),
    zeroline: false,
  });
  const [x0, x1] = (at ?? [0, 0]).map(date);
  Plotly.react(
    $("chart"),
    traces,
    layout({
      margin: MARGIN,
      hovermode: "x unified",
      showlegend: false,
      dragmode: false,
      hoverlabel: { bgcolor: color("card"), font: { color: color("text") } },
      xaxis: {
        type: "date",
        anchor: "y3",
        range: [scene.start, scene.end].map(date),
        fixedrange: true,
        gridcolor: color("line"),
      },
      yaxis: { ...axis("VRAM, GiB", [0.4, 1]), visible: Boolean(scene.gpu) },
      yaxis2: axis("RAM, GiB", [0.08, scene.gpu ? 0.34 : 1]),
      yaxis3: {
        domain: [0, 0.06],
        fixedrange: true,
        range: [-1, 1],
        tickvals: [0],
        ticktext: ["events"],
        showgrid: false,
        zeroline: false,
      },
      shapes: at
        ? [
            {
              type: "rect",
              yref: "paper",
              x0,
              x1,
              y0: 0,
              y1: 1,
              fillcolor: color("graph"),
              opacity: 0.3,
              line: { width: 1 },
            },
          ]
        : [],
    }),
    PLOT_CONFIG,
  );
}

/**
 * @param {Scene} scene
 * @param {Series} series
 * @returns {Curve[]}
 */
function vramCurves({ gpu, failures }, series) {
  if (!gpu) return [];
  const parts = series.samples.map((sample) => vramParts(sample, gpu));
  /** @type {(part: keyof ReturnType<typeof vramParts>) => number[]} */
  const of = (part) => parts.map((each) => each[part]);
  const used = Math.max(...parts.map((each) => Math.max(each.peak, each.live + each.cached) + each.others));
  const showsLimit = (parts.at(-1)?.limit ?? 0) < LIMIT_SHOWN_WITHIN * used || failures.length > 0;
  return [
    { name: "live", fill: "live", bytes: of("live") },
    { name: "cached", fill: "cached", bytes: of("cached") },
    { name: "other processes, context", fill: "others", bytes: of("others") },
    { name: "spilled to RAM", fill: "spilled", bytes: of("spilled") },
    { name: "paged out to RAM", fill: "paged", bytes: of("paged") },
    { name: "asleep", fill: "asleep", bytes: of("asleep") },
    { name: "peak of tensors", fill: "text", bytes: of("peak"), line: PEAK },
    {
      name: "limit",
      fill: "bad",
      bytes: showsLimit ? of("limit").map((each) => each || Number.NaN) : [],
      line: { width: 1.5, dash: "dash" },
    },
  ];
}

/**
 * @param {Series} series
 * @returns {Curve[]}
 */
function ramCurves(series) {
  const parts = series.samples.map(ramParts);
  /** @type {(part: keyof ReturnType<typeof ramParts>) => number[]} */
  const of = (part) => parts.map((each) => each[part]);
  return [
    { name: "tensors", fill: "live", bytes: of("tensors") },
    { name: "cache", fill: "cached", bytes: of("cache") },
    { name: "pinned", fill: "pinned", bytes: of("pinned") },
    { name: "spill", fill: "spilled", bytes: of("spill") },
    { name: "rest", fill: "others", bytes: of("rest") },
    { name: "peak of tensors", fill: "text", bytes: of("peak"), line: PEAK },
  ];
}

/**
 * @param {Curve} curve
 * @param {Date[]} x
 * @param {string} yaxis
 * @returns {Plotly.Data}
 */
function traceOf({ name, fill, bytes, line }, x, yaxis) {
  const style = line ? {} : { stackgroup: yaxis, fillcolor: color(fill) };
  const y = bytes.map((each) => each / GIB);
  return {
    name,
    x,
    y,
    yaxis,
    mode: "lines",
    hovertemplate: "%{y:.2f} GiB",
    line: { width: 0, ...line, color: color(fill) },
    ...style,
  };
}

/**
 * @param {Series["events"]} unsorted
 * @param {(seconds: number) => Date} date
 * @returns {Plotly.Data}
 */
function eventsTrace(unsorted, date) {
  /** @type {(event: {kind: unknown}) => number} */
  const failed = (event) => Number(event.kind === "oom");
  const events = [...unsorted].sort((one, other) => failed(one) - failed(other)); // Failures are drawn on top.
  return {
    name: "",
    yaxis: "y3",
    mode: "markers",
    hoverinfo: "text",
    cliponaxis: false,
    x: events.map((event) => date(event.time_s)),
    y: events.map(() => 0),
    text: events.map((event) => forPlotly(`${event.kind}: ${event.text}`.slice(0, 120))),
    marker: {
      opacity: 1,
      line: { width: 0 },
      size: events.map((event) => (failed(event) ? 13 : 9)),
      symbol: events.map((event) => (failed(event) ? "x" : "diamond")),
      color: events.map((event) => color(failed(event) ? "bad" : "graph")),
    },
  };
}
