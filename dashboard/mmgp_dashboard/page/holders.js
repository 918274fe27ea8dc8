// Who holds memory at one moment: a treemap by model, module and line, and a table.
import { $, PLOT_CONFIG, color, duration, element, forPlotly, layout, size } from "./common.js";

const ROWS = 100;
const TILES = 40; // Plotly takes milliseconds for each, and smaller ones have no room for a name.
const PALETTE = ["#2563c9", "#b85f08", "#0f7f72", "#8250c4", "#b83a6e", "#54791b"];
const UNOWNED = "#68717f";

// A tower's blocks are alike, so they count as one.
const folded = (path) => path.replace(/(^|\.)\d+(?=\.|$)/g, "$1*");

function merge(groups) {
  const merged = new Map();
  for (const group of groups) {
    const names = { ...group, module: folded(group.module) };
    const key = JSON.stringify([names.model, names.module, names.line, names.caller, names.tags]);
    const row = merged.get(key) ?? { ...names, bytes: 0, allocations: 0 };
    row.bytes += group.bytes;
    row.allocations += group.allocations;
    row.oldest_s = Math.max(row.oldest_s, group.oldest_s);
    merged.set(key, row);
  }
  return [...merged.values()].sort((one, other) => other.bytes - one.bytes);
}

const ownerOf = (row) => row.model || row.tags[0] || "outside any model";

let drawn = "";

function drawTreemap(everything, unlisted) {
  const rows = everything.slice(0, TILES);
  const rest = everything.slice(TILES).reduce((sum, row) => sum + row.bytes, unlisted);
  const key = JSON.stringify([color("card"), size(rest), rows.map((row) => [row.model, row.module, row.line, row.tags, size(row.bytes)])]);
  if (key === drawn) return;
  drawn = key;
  const owners = [...new Set(rows.filter((row) => row.model || row.tags.length).map(ownerOf))].sort();
  const nodes = new Map();
  // Each step of a path is a name, and a form of it that is short enough for a tile.
  const add = (path, bytes) => path.forEach(([name, label = name], depth) => {
    const [id, parent] = [depth + 1, depth].map((length) => (length ? JSON.stringify(path.slice(0, length)) : ""));
    const fill = PALETTE[owners.indexOf(path[0][0]) % PALETTE.length] ?? UNOWNED;
    if (!nodes.has(id)) nodes.set(id, { id, parent, name, label, fill, bytes: 0 });
    nodes.get(id).bytes += bytes;
  });
  for (const row of rows) {
    const tags = row.tags.slice(row.model ? 0 : 1).map((tag) => [tag]);
    const module = [row.module, row.module.replace(/^.*\.(?=[^*])/, "")];
    const line = [row.line, row.line.replace(/^.*:(\d+) in .*$/, "line $1")];
    add([[ownerOf(row)], ...tags, module, line].filter(([name]) => name), row.bytes);
  }
  if (rest) add([["smaller ones"]], rest);
  const column = (read) => [...nodes.values()].map(read);
  Plotly.react($("treemap"), [{
    type: "treemap", branchvalues: "total", textinfo: "label+text", hoverinfo: "text", pathbar: { visible: false },
    ids: column((node) => node.id), parents: column((node) => node.parent), values: column((node) => node.bytes),
    labels: column((node) => forPlotly(node.label)), text: column((node) => size(node.bytes)),
    hovertext: column((node) => `${forPlotly(node.name)}<br>${size(node.bytes)}`),
    textfont: { color: "#fff" }, tiling: { pad: 1 }, root: { color: "rgba(0,0,0,0)" },
    marker: { colors: column((node) => node.fill), line: { width: 1, color: color("card") }, pad: { t: 20, l: 3, r: 3, b: 3 } },
  }], layout({ margin: { l: 0, r: 0, t: 0, b: 0 }, uirevision: 1, uniformtext: { minsize: 11, mode: "hide" } }), PLOT_CONFIG);
}

function tableRow(figures, ...origin) {
  return element("tr", {}, ...figures.map((text) => element("td", { className: "number" }, text)), element("td", {}, ...origin));
}

export function drawHolders(view, whyNone) {
  const isEmpty = !view?.total;
  $("no-holders").hidden = !isEmpty;
  $("no-holders").textContent = view ? "No tensor is live." : whyNone;
  $("holdings").hidden = isEmpty;
  if (isEmpty) return;
  const rows = merge(view.groups);
  const lines = rows.slice(0, ROWS).map((row) => tableRow(
    [size(row.bytes), row.allocations.toLocaleString(), duration(row.oldest_s)],
    element("b", {}, row.model || "outside any model"), ` ${row.module} `,
    ...row.tags.map((tag) => element("span", { className: "badge" }, tag)),
    element("div", {}, row.line),
    row.caller && row.caller !== row.line ? element("div", {}, `from ${row.caller}`) : "",
  ));
  const rest = rows.slice(ROWS).reduce((sum, row) => sum + row.bytes, view.unlisted);
  if (rest) lines.push(tableRow([size(rest), "", ""], "Small tensors, and smaller origins"));
  $("groups").replaceChildren(...lines);
  drawTreemap(rows, view.unlisted);
}
