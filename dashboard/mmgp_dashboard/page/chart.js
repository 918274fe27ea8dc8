// VRAM, RAM and the events, over one axis of time.
import { $, GIB, PLOT_CONFIG, color, dateOf, forPlotly, layout } from "./common.js";

const LIMIT_SHOWN_WITHIN = 3; // A limit that is far above the job would flatten it.

export function drawChart(process, device, series, range, onZoom) {
  const times = series.samples.map((sample) => dateOf(process, sample.t));
  const values = (read) => series.samples.map((sample) => read((name) => sample[name] ?? 0) / GIB);
  const traces = [];
  const add = (name, yaxis, y, style) => {
    const legend = yaxis === "y" ? "legend" : "legend2";
    if (y.some((each) => each > 0)) traces.push({ name, x: times, y, yaxis, legend, mode: "lines", hovertemplate: "%{y:.2f} GiB", ...style });
  };
  const area = (name, yaxis, fill, read) =>
    add(name, yaxis, values(read), { stackgroup: yaxis, fillcolor: color(fill), line: { width: 0, color: color(fill) } });
  const peakStyle = { line: { width: 1, color: color("text") } };

  if (device) {
    area("live", "y", "live", (of) => of(`${device}.live`));
    area("cached", "y", "cached", (of) => Math.max(of(`${device}.reserved`) - of(`${device}.live`), 0));
    area("other processes, context", "y", "others", (of) => of(`${device}.others`));
    // The sampled figure `spilled` includes what is paged out.
    area("spilled to RAM", "y", "spilled", (of) => Math.max(of(`${device}.spilled`) - of(`${device}.paged_out`), 0));
    area("paged out to RAM", "y", "paged", (of) => of(`${device}.paged_out`));
    add("peak of tensors", "y", values((of) => of(`${device}.peak`)), peakStyle);
    const limit = values((of) => of(`${device}.limit`));
    const used = Math.max(...values((of) => of(`${device}.peak_reserved`) + of(`${device}.others`)));
    if (limit.at(-1) < LIMIT_SHOWN_WITHIN * used || process.failed_at !== null) {
      add("limit", "y", limit.map((each) => each || null), { line: { width: 1.5, dash: "dash", color: color("bad") } });
    }
  }
  for (const [name, fill] of [["tensors", "live"], ["cache", "cached"], ["pinned", "pinned"], ["spill", "spilled"], ["rest", "others"]]) {
    area(name, "y2", fill, (of) => of(`ram.${name}`));
  }
  add("peak of tensors", "y2", values((of) => of("ram.peak")), peakStyle);
  const failed = (event) => event.kind === "oom";
  const events = [...series.events].sort((one, other) => failed(one) - failed(other)); // Failures are drawn on top.
  traces.push({
    name: "", yaxis: "y3", mode: "markers", showlegend: false, hoverinfo: "text", cliponaxis: false,
    x: events.map((event) => dateOf(process, event.time_s)),
    y: events.map(() => 0),
    text: events.map((event) => forPlotly(`${event.kind}: ${event.text}`.slice(0, 120))),
    marker: {
      opacity: 1, line: { width: 0 },
      size: events.map((event) => (failed(event) ? 13 : 9)),
      symbol: events.map((event) => (failed(event) ? "x" : "diamond")),
      color: events.map((event) => color(failed(event) ? "bad" : "graph")),
    },
  });

  const ramTop = device ? 0.3 : 0.85;
  const axis = (text, domain) =>
    ({ domain, title: { text, font: { size: 12 } }, rangemode: "tozero", fixedrange: true, gridcolor: color("line"), zeroline: false });
  const legend = (y) => ({ orientation: "h", x: 0, y, yanchor: "bottom", traceorder: "normal", itemclick: false, itemdoubleclick: false });
  const chart = $("chart");
  Plotly.react(chart, traces, layout({
    margin: { l: 56, r: 12, t: 4, b: 38 }, hovermode: "x unified", showlegend: true,
    hoverlabel: { bgcolor: color("card"), font: { color: color("text") } },
    xaxis: { type: "date", anchor: "y3", range: range.map((seconds) => dateOf(process, seconds)), gridcolor: color("line") },
    yaxis: { ...axis("VRAM, GiB", [0.42, 0.92]), visible: Boolean(device) },
    yaxis2: axis("RAM, GiB", [0.08, ramTop]),
    yaxis3: { domain: [0, 0.06], fixedrange: true, range: [-1, 1], tickvals: [0], ticktext: ["events"], showgrid: false, zeroline: false },
    legend: legend(0.92), legend2: legend(ramTop),
  }), PLOT_CONFIG);
  chart.removeAllListeners("plotly_relayout");
  chart.on("plotly_relayout", (change) => {
    const ends = change["xaxis.range"] ?? [change["xaxis.range[0]"], change["xaxis.range[1]"]];
    const seconds = (end) => new Date(String(end).replace(/^([\d-]+)$/, "$1 00:00").replace(" ", "T")) / 1000 - process.started;
    if (ends.every((end) => Number.isFinite(seconds(end)))) onZoom(ends.map(seconds));
  });
}
