// The parts into which a sample splits the VRAM and the RAM. The tiles and the chart share them, so they agree.
import { $, tiles } from "./dom.js";
import { size } from "./format.js";

/** @typedef {Record<string, number>} Sample */

/**
 * @param {Sample} sample
 * @param {string} gpu
 */
export function vramParts(sample, gpu) {
  /** @type {(name: string) => number} */
  const of = (name) => sample[`${gpu}.${name}`] ?? 0;
  return {
    live: of("live"),
    cached: Math.max(of("reserved") - of("live"), 0),
    others: of("others"),
    spilled: Math.max(of("spilled") - of("paged_out"), 0), // The sampled figure includes what is paged out.
    paged: of("paged_out"),
    asleep: of("asleep"),
    free: Math.max(Math.min(of("limit"), of("total") - of("others")) - of("reserved"), 0),
    limit: of("limit"),
    peak: of("peak"),
  };
}

/**
 * A tensor's untouched pages take no RAM, so each part is cut to what is left of the whole.
 * @param {Sample} sample
 */
export function ramParts(sample) {
  const whole = (sample["ram.resident"] ?? 0) + (sample["ram.outside"] ?? 0);
  let rest = whole;
  const [pinned, spill, tensors, cache] = ["pinned", "spill", "tensors", "cache"].map((name) => {
    const part = Math.min(sample[`ram.${name}`] ?? 0, rest);
    rest -= part;
    return part;
  });
  return { whole, pinned, spill, tensors, cache, rest, peak: sample["ram.peak"] ?? 0 };
}

/** @param {Scene} scene */
export function drawTiles({ sample, gpu }) {
  const ram = ramParts(sample);
  /** @type {[string, number | false, string?][]} */
  let entries = [
    ["RAM", ram.whole],
    ["CPU tensors", ram.tensors, "live"],
    ["Cache", ram.cache, "cached"],
    ["The rest", ram.rest, "others"],
  ];
  if (gpu) {
    const vram = vramParts(sample, gpu);
    const pages = `${gpu}.paged_out` in sample;
    entries = [
      ["Live", vram.live, "live"],
      ["Cached", vram.cached, "cached"],
      ["Others, context", vram.others, "others"],
      [`Free of ${size(vram.limit)}`, vram.limit > 0 && vram.free],
      ["Spilled", (!pages || vram.spilled > 0) && vram.spilled, "spilled"],
      ["Paged out", pages && vram.paged, "paged"],
      ["Asleep", vram.asleep > 0 && vram.asleep, "asleep"],
      ["RAM", ram.whole],
      ["Pinned RAM", ram.pinned + ram.spill],
    ];
  }
  const known = "t" in sample ? entries : [];
  tiles(
    $("tiles"),
    known.flatMap(([label, bytes, fill]) => (bytes === false ? [] : [[label, size(bytes), fill]])),
  );
}
