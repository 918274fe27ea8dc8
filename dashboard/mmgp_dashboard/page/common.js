// Names, tags and paths come from the watched job. They reach the page only as text nodes, or through `forPlotly`.
export const GIB = 2 ** 30;
export const $ = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Plotly reads tags and entities in its labels.
export const forPlotly = (text) => String(text).replace(/[&<>]/g, (each) => `&#${each.charCodeAt(0)};`);

export const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

export function swatch(name) {
  const made = element("span", { className: "swatch" });
  made.style.background = `var(--${name})`;
  return made;
}

export function size(bytes) {
  for (const [unit, scale] of [["GiB", GIB], ["MiB", 2 ** 20], ["KiB", 2 ** 10]]) {
    if (bytes >= scale) return `${(bytes / scale).toFixed(bytes >= 100 * scale ? 0 : 2)} ${unit}`;
  }
  return `${bytes} B`;
}

export function duration(seconds) {
  for (const [unit, scale] of [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]]) {
    if (seconds >= scale) return `${(seconds / scale).toFixed(seconds >= 10 * scale ? 0 : 1)} ${unit}`;
  }
  return `${Math.round(seconds * 1000)} ms`;
}

export const dateOf = (process, seconds) => new Date((process.started + seconds) * 1000);
const CLOCK = new Intl.DateTimeFormat([], { timeStyle: "medium", hour12: false });
export const clock = (process, seconds) => CLOCK.format(dateOf(process, seconds));

// Runs `build` only when `key` has changed, so that a control is not replaced under the pointer.
export function rebuild(parent, key, build) {
  const text = JSON.stringify(key);
  if (parent.dataset.key === text) return;
  parent.dataset.key = text;
  parent.replaceChildren(...build());
}

export function tabs(parent, choices, chosen, choose) {
  rebuild(parent, [choices, chosen], () => choices.map(([value, label]) =>
    element("button", { ariaPressed: String(value === chosen), onclick: () => choose(value) }, label)));
}

export function layout(own) {
  return { paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)", font: { color: color("faint"), family: "system-ui, sans-serif" }, ...own };
}

export const PLOT_CONFIG = { displayModeBar: false, responsive: true, showTips: false, doubleClick: false };
