// Paging and offload: what is in RAM and whose it is, the bus, the GPU's waits, and what cannot move.
import { $, element, setText, tiles } from "./dom.js";
import { clock, duration, percent, size } from "./format.js";
import { drawRows } from "./table.js";
import { OUTSIDE } from "./treemap.js";

/** @param {Scene} scene */
export function drawTraffic({ process, traffic, view, present }) {
  const inRam = [
    ...(view?.models ?? []).flatMap((model) =>
      Object.entries(model.away).map(([place, bytes]) => ({
        owner: model.name || OUTSIDE,
        how: place.replace("_", " "),
        bytes,
      })),
    ),
    ...Object.entries((view?.when ?? "now") === "now" ? (present?.pinned ?? {}) : {}).map(([owner, bytes]) => ({
      owner,
      how: "pinned",
      bytes,
    })),
  ].sort((one, other) => other.bytes - one.bytes);
  const fixed = present?.fixed ?? [];
  $("traffic").hidden = !traffic && !inRam.length;
  setText($("traffic-note"), traffic?.seconds ? `over ${duration(traffic.seconds)}` : "");
  tiles($("bus"), traffic?.seconds ? busTiles(traffic) : []);
  $("in-ram").hidden = !inRam.length;
  setText($("in-ram-title"), view ? `Outside VRAM at ${clock(process, view.time_s)}` : "Outside VRAM");
  drawRows(
    $("in-ram-rows"),
    inRam.map(({ owner, how, bytes }) => ({
      key: [owner, how],
      figures: [size(bytes)],
      subject: () => [element("b", {}, owner), " ", element("span", { className: "badge" }, how)],
    })),
  );
  $("fixed").hidden = !fixed.length;
  drawRows(
    $("fixed-rows"),
    fixed.map(({ reason, line, bytes }) => ({
      key: [reason, line],
      figures: [size(bytes)],
      subject: () => [`Because ${reason}`, element("div", {}, line)],
    })),
  );
}

/**
 * @param {NonNullable<Scene["traffic"]>} traffic
 * @returns {[string, string][]}
 */
function busTiles({ seconds, to_gpu, to_ram, waited_s, bus_rate }) {
  /** @type {(bytes: number) => string} */
  const rate = (bytes) =>
    `${size(bytes / seconds)}/s${bus_rate ? ` (${percent(bytes / seconds / bus_rate)} of the link)` : ""}`;
  return [
    ["To the GPU", rate(to_gpu)],
    ["To RAM", rate(to_ram)],
    ["The GPU waited", `${duration(waited_s)} (${percent(Math.min(waited_s / seconds, 1))})`],
  ];
}
