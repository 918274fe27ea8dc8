// Tables whose rows outlast a refresh, so that a selection in them does too.
import { element, setText } from "./dom.js";

/**
 * @typedef {object} Row
 * @property {unknown} key It stands for all of the row but its figures.
 * @property {string[]} figures
 * @property {() => (Node | string)[]} subject It makes the content of the cell that says what the row is of.
 * @property {string} [className]
 */

/**
 * @param {HTMLElement} body
 * @param {Row[]} rows
 * @param {number} figuresBefore The subject's cell follows this many of the figures.
 */
export function drawRows(body, rows, figuresBefore = Number.POSITIVE_INFINITY) {
  const old = new Map([...body.querySelectorAll("tr")].map((row) => [row.dataset.key, row]));
  const wanted = rows.map((row) => {
    const key = JSON.stringify([row.key, row.figures.length]);
    const made = old.get(key) ?? newRow(row, key, figuresBefore);
    old.delete(key);
    made.querySelectorAll(".number").forEach((cell, index) => {
      setText(cell, row.figures[index]);
    });
    return made;
  });
  const kept = new Set(wanted);
  for (const row of body.querySelectorAll("tr")) if (!kept.has(row)) row.remove();
  if (wanted.length) arrange(body, wanted);
}

/**
 * @param {Row} row
 * @param {string} key
 * @param {number} figuresBefore
 */
function newRow(row, key, figuresBefore) {
  const cells = row.figures.map(() => element("td", { className: "number" }));
  cells.splice(figuresBefore, 0, element("td", {}, ...row.subject()));
  const made = element("tr", { className: row.className ?? "" }, ...cells);
  made.dataset.key = key;
  return made;
}

/**
 * To move a row would end a selection in it, so the others are put around the selected one.
 * @param {HTMLElement} body
 * @param {HTMLElement[]} rows
 */
function arrange(body, rows) {
  const selected = rows.findIndex((row) => row.contains(getSelection()?.anchorNode ?? null));
  const fixed =
    selected >= 0
      ? selected
      : Math.max(
          rows.findIndex((row) => row.isConnected),
          0,
        );
  if (!rows[fixed].isConnected) body.append(rows[fixed]);
  for (let at = fixed - 1; at >= 0; at--) if (rows[at].nextSibling !== rows[at + 1]) rows[at + 1].before(rows[at]);
  for (let at = fixed + 1; at < rows.length; at++)
    if (rows[at - 1].nextSibling !== rows[at]) rows[at - 1].after(rows[at]);
}
