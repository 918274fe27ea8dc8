// The origins that keep growing.
import { $, setText, showText } from "./dom.js";
import { duration, size } from "./format.js";
import { originOf } from "./holders.js";
import { drawRows } from "./table.js";

/** @param {Scene} scene */
export function drawLeaks({ leaks: { leaks, seconds_until_full: left }, view }) {
  const outlook =
    left === null ? "" : left < 1 ? "The GPU is full." : `At this rate the GPU is full in ${duration(left)}.`;
  setText($("leaks-note"), outlook);
  showText("no-leaks", leaks.length ? "" : view ? "Nothing has kept growing." : "No holder is known.");
  $("growing").hidden = !leaks.length;
  drawRows(
    $("leaks"),
    leaks.map((leak) => ({
      key: [leak.model, leak.module, leak.line, leak.caller, leak.role],
      figures: [
        `${size(60 * leak.bytes_a_second)}/min`,
        size(leak.bytes),
        leak.allocations ? leak.allocations.toLocaleString() : "",
        duration(leak.seconds),
      ],
      subject: () => originOf(leak),
    })),
  );
}
