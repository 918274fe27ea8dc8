// A drag on the chart zooms, a click picks a moment, and a double click undoes both. A vertical swipe scrolls.
import { MARGIN } from "./chart.js";
import { $ } from "./dom.js";

const PIXELS_OF_A_CLICK = 6;
const MS_OF_A_DOUBLE_CLICK = 400;
const SHORTEST_RANGE = 0.05; // This is in seconds.

/** @typedef {{range: Times, samples: Series["samples"]}} Charted */

/**
 * @param {() => Charted | null} charted It returns what the chart shows.
 * @param {(range: Times | null, at: Times | null) => void} choose
 * @returns {() => boolean} It says whether a pointer is down, during which the chart must hold still.
 */
export function watchGestures(charted, choose) {
  const area = $("chart-area");
  let from = Number.NaN;
  let clickedAt = Number.NEGATIVE_INFINITY;
  /** @type {(event: PointerEvent) => number} */
  const xOf = (event) =>
    Math.min(Math.max(event.clientX - area.getBoundingClientRect().left, MARGIN.l), area.clientWidth - MARGIN.r);
  const end = () => {
    from = Number.NaN;
    $("brush").hidden = true;
  };

  area.onpointerdown = (event) => {
    if (event.button !== 0) return;
    event.preventDefault(); // Plotly would cover the page until the button is released.
    area.setPointerCapture(event.pointerId);
    from = xOf(event);
  };
  area.onpointermove = (event) => {
    const width = Math.abs(xOf(event) - from);
    $("brush").hidden = !(width > PIXELS_OF_A_CLICK);
    if (width) Object.assign($("brush").style, { left: `${Math.min(from, xOf(event))}px`, width: `${width}px` });
  };
  area.onpointercancel = end;
  area.onpointerup = (event) => {
    const [left, right, shown] = [Math.min(from, xOf(event)), Math.max(from, xOf(event)), charted()];
    end();
    if (!shown || Number.isNaN(left)) return;
    const [start, stop] = shown.range;
    /** @type {(x: number) => number} */
    const timeAt = (x) =>
      Number((start + ((x - MARGIN.l) / (area.clientWidth - MARGIN.l - MARGIN.r)) * (stop - start)).toFixed(4));
    if (right - left > PIXELS_OF_A_CLICK) {
      choose([timeAt(left), Math.max(timeAt(right), timeAt(left) + SHORTEST_RANGE)], null);
    } else if (event.timeStamp - clickedAt < MS_OF_A_DOUBLE_CLICK) {
      clickedAt = Number.NEGATIVE_INFINITY;
      choose(null, null);
    } else {
      clickedAt = event.timeStamp;
      choose(
        shown.range,
        wholeSamples(shown.samples, timeAt(left - PIXELS_OF_A_CLICK / 2), timeAt(left + PIXELS_OF_A_CLICK / 2)),
      );
    }
  };
  return () => !Number.isNaN(from);
}

/**
 * Widens a range to the samples around it, since the chart shows a peak for all the time between two of them.
 * @param {Series["samples"]} samples
 * @param {number} start
 * @param {number} end
 * @returns {Times}
 */
function wholeSamples(samples, start, end) {
  return [samples.findLast((each) => each.t <= start)?.t ?? start, samples.find((each) => each.t >= end)?.t ?? end];
}
