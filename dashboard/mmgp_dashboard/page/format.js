// Figures as text.
export const GIB = 2 ** 30;

/** @type {[string, number][]} */
const SIZES = [
  ["GiB", GIB],
  ["MiB", 2 ** 20],
  ["KiB", 2 ** 10],
];
/** @type {[string, number][]} */
const DURATIONS = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
];
const TIME = new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" });
const DATE_AND_TIME = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });

/** @param {number} bytes */
export function size(bytes) {
  const [unit, scale] = SIZES.find((each) => bytes >= each[1]) ?? ["B", 1];
  return `${(bytes / scale).toFixed(scale === 1 || bytes >= 100 * scale ? 0 : 2)} ${unit}`;
}

/** @param {number} seconds */
export function duration(seconds) {
  const [unit, scale] = DURATIONS.find((each) => seconds >= each[1]) ?? ["ms", 0.001];
  return `${(seconds / scale).toFixed(scale < 1 || seconds >= 10 * scale ? 0 : 1)} ${unit}`;
}

/** @param {number} share */
export const percent = (share) => `${Math.round(100 * share)}%`;

/**
 * @param {{started: number}} process
 * @param {number} seconds
 */
export const dateOf = (process, seconds) => new Date((process.started + seconds) * 1000);

/**
 * Gives the date too, unless it is today's.
 * @param {{started: number}} process
 * @param {number} seconds
 */
export function clock(process, seconds) {
  const date = dateOf(process, seconds);
  return (date.toDateString() === new Date().toDateString() ? TIME : DATE_AND_TIME).format(date);
}

/** @param {string} gpu */
export const gpuName = (gpu) => `GPU ${gpu.slice("gpu".length)}`;

/** @param {Model["away"]} away */
export const awayInWords = (away) =>
  Object.entries(away)
    .map(([place, bytes]) => `${size(bytes)} ${place.replace("_", " ")}`)
    .join(", ");
