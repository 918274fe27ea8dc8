// A treemap of the models and their modules. Each tile has the whole size of what it names.
import { $, color } from "./dom.js";
import { size } from "./format.js";
import { forPlotly, layout, PLOT_CONFIG } from "./plots.js";

export const OUTSIDE = "outside any model";
const TILES = 40; // Plotly takes milliseconds for each, and smaller ones have no room for a name.
const MODELS = 12;
const PALETTE = ["#2563c9", "#b85f08", "#0f7f72", "#8250c4", "#b83a6e", "#54791b"];
const UNOWNED = "#68717f";
const LAYOUT = { margin: { l: 0, r: 0, t: 0, b: 0 }, uniformtext: { minsize: 11, mode: "hide" } };

/** @typedef {{id: string, parent: string, name: string, label: string, bytes: number, fill: string, model: string | null}} Tile */

/** @type {{subject: string, model: string | null}} */
let zoom = { subject: "", model: null };
let drawn = "";

/**
 * @param {View} view
 * @param {string} subject A zoom ends when this changes.
 */
export async function drawTreemap(view, subject) {
  if (zoom.subject !== subject || !view.models.some((each) => each.name === zoom.model))
    zoom = { subject, model: null };
  /** @param {string | null} model */
  const zoomTo = (model) => {
    zoom = { subject, model };
    drawTreemap(view, subject);
  };
  $("unzoom").hidden = zoom.model === null;
  $("unzoom").onclick = () => zoomTo(null);
  const all = tilesOf(view);
  const key = JSON.stringify([color("card"), all.map((tile) => [tile.id, size(tile.bytes)])]);
  const plot = /** @type {Plotly.PlotlyHTMLElement} */ ($("treemap"));
  if (key !== drawn) {
    drawn = key;
    await Plotly.react(plot, [traceOf(all)], layout(LAYOUT), PLOT_CONFIG);
  }
  // The answer `false` keeps Plotly from zooming by itself.
  const events = /** @type {{on: (name: string, listener: (event: Plotly.PlotMouseEvent) => false) => void}} */ (
    /** @type {unknown} */ (plot)
  );
  plot.removeAllListeners?.("plotly_treemapclick");
  events.on?.("plotly_treemapclick", ({ points }) => {
    zoomTo(zoom.model === null ? (all[points[0].pointNumber]?.model ?? null) : null);
    return false;
  });
}

/** @param {View} view */
function tilesOf(view) {
  const models = view.models.filter((each) => zoom.model === null || each.name === zoom.model).slice(0, MODELS);
  const names = view.models
    .map((each) => each.name)
    .filter(Boolean)
    .sort();
  const largest = new Set(
    models
      .flatMap((each) => each.modules)
      .sort((one, other) => other.bytes - one.bytes)
      .slice(0, TILES),
  );
  /** @type {Tile[]} */
  const all = models.flatMap(({ name: model, bytes, modules }) => {
    const [parent, fill] = [JSON.stringify([model]), PALETTE[names.indexOf(model) % PALETTE.length] ?? UNOWNED];
    const shown = modules.filter((each) => largest.has(each));
    const rest = shown.reduce((left, each) => left - each.bytes, bytes);
    const children = [
      ...shown,
      ...(rest ? [{ name: `${modules.length - shown.length} smaller ones`, bytes: rest }] : []),
    ];
    return [
      {
        id: parent,
        parent: "",
        name: model || OUTSIDE,
        label: `${model || OUTSIDE}, ${size(bytes)}`,
        bytes,
        fill,
        model,
      },
      ...children.map((each, at) => ({
        id: `${parent}${at} ${each.name}`,
        parent,
        name: each.name || model,
        label: shortName(each.name, model),
        bytes: each.bytes,
        fill,
        model,
      })),
    ];
  });
  const bytes = zoom.model === null ? models.reduce((left, each) => left - each.bytes, view.total) : 0;
  return bytes > 0
    ? [
        ...all,
        { id: "rest", parent: "", name: "smaller ones", label: "smaller ones", bytes, fill: UNOWNED, model: null },
      ]
    : all;
}

/**
 * Shortens a module's path, or a line of code, to what fits in a tile.
 * @param {string} name
 * @param {string} model
 */
function shortName(name, model) {
  return model
    ? name.replace(/^.*\.(?=[^*])/, "") || "its own"
    : name.replace(/^.*[/\\](?=[^/\\]*:\d+ in )/, "").replace(/(:\d+) in .*$/, "$1");
}

/** @param {Tile[]} all */
function traceOf(all) {
  const trace = {
    type: "treemap",
    branchvalues: "total",
    textinfo: "label+text",
    hoverinfo: "text",
    pathbar: { visible: false },
    ids: all.map((tile) => tile.id),
    parents: all.map((tile) => tile.parent),
    values: all.map((tile) => tile.bytes),
    labels: all.map((tile) => forPlotly(tile.label)),
    text: all.map((tile) => size(tile.bytes)),
    hovertext: all.map((tile) => `${forPlotly(tile.name)}<br>${size(tile.bytes)}`),
    textfont: { color: "#fff" },
    tiling: { pad: 1 },
    root: { color: "rgba(0,0,0,0)" },
    marker: {
      colors: all.map((tile) => tile.fill),
      line: { width: 1, color: color("card") },
      pad: { t: 20, l: 3, r: 3, b: 3 },
    },
  };
  return /** @type {Plotly.Data} */ (/** @type {unknown} */ (trace)); // Plotly's typings lack a treemap's options.
}
