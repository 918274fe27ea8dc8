// What the user has picked. It lives in the address, so that a reload or a link shows the same.

/**
 * @typedef {object} Choice
 * @property {string} job
 * @property {string} gpu It is empty, as `when` is, until the user picks one.
 * @property {string} memory
 * @property {string} when
 * @property {number} span The seconds that a live chart shows, or 0 for all.
 * @property {Times | null} range What the chart shows while it is paused or zoomed.
 * @property {Times | null} at The part of the range that was clicked.
 * @property {string} filter
 */

/** @type {Choice} */
export const DEFAULTS = { job: "", gpu: "", memory: "vram", when: "", span: 600, range: null, at: null, filter: "" };

/** @returns {Choice} */
export function readChoice() {
  const given = new URLSearchParams(location.hash.slice(1));
  /** @type {(name: string, allowed: string[]) => string} */
  const oneOf = (name, allowed) => allowed.find((each) => each === given.get(name)) ?? allowed[0];
  const span = Number.parseFloat(given.get("span") ?? "");
  const range = timesIn(given.get("range"));
  return {
    job: given.get("job") ?? "",
    gpu: given.get("gpu") ?? "",
    memory: oneOf("memory", ["vram", "ram"]),
    when: oneOf("when", ["", "now", "peak", "failure"]),
    span: Number.isFinite(span) && span >= 0 ? span : DEFAULTS.span,
    range,
    at: range && timesIn(given.get("at")),
    filter: (given.get("filter") ?? "").slice(0, 1000),
  };
}

/** @param {Choice} choice */
export function writeChoice(choice) {
  const usual = new Map(Object.entries(DEFAULTS));
  const changed = Object.entries(choice).filter(([name, value]) => value !== usual.get(name));
  const text = new URLSearchParams(changed.map(([name, value]) => [name, [value].flat().join("_")]));
  history.replaceState(null, "", `#${text}`);
}

/**
 * Returns the parameters of the route `scene`, but for its `points`.
 * @param {Choice} choice
 */
export function queryFor({ gpu, memory, when, span, range, at, filter }) {
  const all = { gpu, memory, when, span, filter, start: range?.[0], end: range?.[1], since: at?.[0], until: at?.[1] };
  const given = Object.entries(all).filter(([, value]) => value !== undefined && value !== "");
  return String(new URLSearchParams(given.map(([name, value]) => [name, String(value)])));
}

/**
 * @param {string | null} text
 * @returns {Times | null}
 */
function timesIn(text) {
  const [start, end] = (text ?? "").split("_").map(Number.parseFloat);
  return Math.abs(start) < 1e9 && Math.abs(end) < 1e9 && start <= end ? [start, end] : null;
}
