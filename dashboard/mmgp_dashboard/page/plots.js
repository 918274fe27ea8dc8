// What the chart and the treemap ask of Plotly.
import { color } from "./dom.js";

/** @type {Partial<Plotly.Config>} */
export const PLOT_CONFIG = { displayModeBar: false, responsive: true, showTips: false, doubleClick: false };

/**
 * Plotly reads tags and entities in its labels.
 * @param {string} text
 */
export const forPlotly = (text) => text.replace(/[&<>]/g, (each) => `&#${each.charCodeAt(0)};`);

/**
 * @param {Partial<Plotly.Layout>} own
 * @returns {Partial<Plotly.Layout>}
 */
export function layout(own) {
  const font = { color: color("faint"), family: "system-ui, sans-serif" };
  return { paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)", font, ...own };
}
