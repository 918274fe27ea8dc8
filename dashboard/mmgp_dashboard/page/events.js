// The list of events.
import { $, element, setText, showText } from "./dom.js";
import { clock } from "./format.js";
import { drawRows } from "./table.js";

/**
 * @param {Scene} scene
 * @param {import("./choice.js").Choice} choice
 */
export function drawEvents({ process, events: { events, count, unsearched } }, { filter, range }) {
  const where = range ? " in this range" : "";
  showText("no-events", count ? "" : filter.trim() ? `No event${where} matches.` : `No event${where || " yet"}.`);
  const notes = [
    count > events.length ? `the latest ${events.length} of ${count.toLocaleString()}${where}` : where.trim(),
    unsearched ? `${unsearched.toLocaleString()} others are not kept` : "",
  ];
  setText($("events-note"), notes.filter(Boolean).join("; "));
  drawRows(
    $("events"),
    events.toReversed().map(({ time_s, kind, text }) => ({
      key: [process.id, time_s, kind, text],
      className: kind === "oom" ? "oom" : "",
      figures: [clock(process, time_s)],
      subject: () => [element("span", { className: "badge" }, String(kind).slice(0, 24)), String(text)],
    })),
  );
}
