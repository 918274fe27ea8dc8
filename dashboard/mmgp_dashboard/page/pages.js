// The map of a GPU's pages. A square's fill is how much of it is in use.
import { $, color, legend, setText, showText } from "./dom.js";
import { size } from "./format.js";

/** @type {Record<string, [string, string]>} */
const KINDS = { v: ["live", "live"], g: ["graph pool", "graph"], s: ["asleep", "asleep"], r: ["in RAM", "spilled"] };
const LARGEST_SQUARE = 22;

/**
 * @param {PageMap | null} map
 * @param {string} whyNone
 */
export function drawPages(map, whyNone) {
  const count = (map?.cells.length ?? 0) / 2;
  showText("no-pages", count ? "" : map ? "The allocator holds no page." : whyNone);
  $("paged").hidden = count === 0;
  setText($("pages-note"), map && count ? `${count.toLocaleString()} squares of ${size(map.cell_size)}` : "");
  if (!map || !count) return;
  legend($("pages-legend"), [KINDS.v, ["free", "cached"], KINDS.g, KINDS.s, KINDS.r]);

  const canvas = /** @type {HTMLCanvasElement} */ ($("pages"));
  const { clientWidth: width, clientHeight: height } = canvas;
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  pen.scale(devicePixelRatio, devicePixelRatio);
  let side = LARGEST_SQUARE;
  while (side > 2 && Math.floor(width / side) * Math.floor(height / side) < count) side -= 1;
  const columns = Math.floor(width / side);
  const fills = Object.fromEntries(Object.entries(KINDS).map(([letter, [, name]]) => [letter, color(name)]));
  const free = color("cached");
  for (let index = 0; index < count; index++) {
    const [kind, used] = [map.cells[2 * index], Number(map.cells[2 * index + 1]) / 9];
    const [x, y, inner] = [(index % columns) * side, Math.floor(index / columns) * side, side - 1];
    pen.globalAlpha = kind === "v" ? 1 : 0.3;
    pen.fillStyle = kind === "v" ? free : fills[kind];
    pen.fillRect(x, y, inner, inner);
    pen.globalAlpha = 1;
    pen.fillStyle = fills[kind];
    pen.fillRect(x, y + inner * (1 - used), inner, inner * used);
  }
}
