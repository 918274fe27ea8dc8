// Keeps the page in step with the server, and with what the user has picked.
import { drawChart } from "./chart.js";
import { DEFAULTS, queryFor, readChoice, writeChoice } from "./choice.js";
import { $, control, element, showText } from "./dom.js";
import { watchGestures } from "./gestures.js";
import { drawFailure, drawProcesses, noticeFor } from "./header.js";
import { drawScene } from "./scene.js";
import { fetchOverview, fetchScene, pathOf, request } from "./server.js";

/** @import { Choice } from "./choice.js" */

const POINTS = 500;
const MS = { betweenScenes: 100, betweenCharts: 1000, retry: 1000, remark: 6000, switching: 1500 };

let choice = readChoice();
/** @type {Overview | null} */
let overview = null;
/** @type {{choice: Choice, scene: Scene} | null} */
let shown = null;
/** @type {{choice: Choice, scene: Scene, series: Series, at: number} | null} */
let charted = null;
const status = { trouble: "", remark: "", switchedAt: 0 };
let wake = () => {};

const chosen = () => overview?.processes.find((each) => each.id === choice.job);

/** @param {Partial<Choice>} values */
function change(values) {
  choice = { ...choice, ...values };
  writeChoice(choice);
  drawFrame();
  wake();
}

/** @param {Error} error */
function remark(error) {
  status.remark = error.message;
  drawFrame();
  setTimeout(() => {
    status.remark = "";
    drawFrame();
  }, MS.remark);
}

// Draws all but the scene, which is hidden unless it is the chosen job's.
function drawFrame() {
  const [process, processes] = [chosen(), overview?.processes ?? []];
  const isShown = Boolean(process) && shown?.choice.job === choice.job;
  const unknown = overview && choice.job && !process ? "The job in this address is not known to this dashboard." : "";
  showText("notice", status.trouble || status.remark || unknown || noticeFor(process, overview?.ends_at ?? null));
  $("nobody").hidden = !overview || processes.length > 0;
  $("process").hidden = processes.length === 0;
  for (const id of ["scene", "devices", "report"]) $(id).hidden = !isShown;
  if (!isShown) drawFailure(null, () => {});
  drawProcesses(processes, process);
  if (control("filter").value !== choice.filter) control("filter").value = choice.filter;
  if (Date.now() - status.switchedAt > MS.switching) control("debug").checked = process?.records_all ?? false;
}

function redraw() {
  drawFrame();
  if (shown?.choice.job !== choice.job) return;
  drawScene(shown.scene, shown.choice, change);
  if (charted) drawChart(charted.scene, charted.series, charted.choice.at);
}

const isDragging = watchGestures(
  () => charted && { range: [charted.scene.start, charted.scene.end], samples: charted.series.samples },
  (range, at) => change({ range, at, when: range ? "peak" : "" }),
);

/** @param {Summary[]} processes */
function pickFirst(processes) {
  const newest = processes.toSorted((one, other) => other.started - one.started);
  const running = newest.filter((each) => each.state === "running");
  change({ job: (running.find((each) => !each.rank) ?? running[0] ?? newest[0]).id });
}

// Drawing the chart takes several frames, so a live one is drawn only once it has moved by a pixel.
/** @param {Summary} process */
function isChartDue(process) {
  if (charted?.choice !== choice) return true;
  const { start, end, process: before } = charted.scene;
  const pixels = (((process.latest.t ?? 0) - end) / (end - start)) * $("chart").clientWidth;
  const hasChanged = pixels >= 1 || process.state !== before.state || process.failed_at !== before.failed_at;
  return hasChanged && !choice.range && !isDragging() && Date.now() - charted.at >= MS.betweenCharts;
}

async function refresh() {
  if (!chosen() || shown?.choice === choice || status.trouble) overview = await fetchOverview(overview?.version ?? -1);
  if (overview?.processes.length && !choice.job) pickFirst(overview.processes);
  const [process, asked] = [chosen(), choice];
  const before = shown?.choice === asked ? shown.scene.process : null;
  const isStale =
    !before || (!asked.range && (before.version !== process?.version || before.silent_s !== process.silent_s));
  const points = process && isChartDue(process) ? POINTS : 0;
  if (!process || !(isStale || points)) return;
  const scene = await fetchScene(asked.job, queryFor(asked), points);
  if (asked !== choice) return;
  shown = { choice: asked, scene };
  drawFrame();
  drawScene(scene, asked, change);
  if (scene.series && (charted?.choice !== asked || !isDragging())) {
    charted = { ...shown, series: scene.series, at: Date.now() };
    drawChart(scene, scene.series, asked.at);
  }
}

async function follow() {
  for (;;) {
    const asked = choice;
    try {
      if (!document.hidden || !shown) await refresh();
      status.trouble = "";
    } catch (error) {
      if (error instanceof TypeError) reportError(error);
      status.trouble = error instanceof Error ? error.message : String(error);
    }
    drawFrame();
    if (asked !== choice && !status.trouble) continue;
    await new Promise((resolve) => {
      wake = () => resolve(null);
      setTimeout(wake, status.trouble || document.hidden ? MS.retry : MS.betweenScenes);
    });
  }
}

async function downloadReport() {
  if (!shown) return;
  const { choice: asked, scene } = shown;
  const [kind, times] = [scene.gpu ? asked.memory : "ram", asked.at ?? asked.range];
  const response = await request(
    pathOf(asked.job, `report?kind=${kind}${times ? `&start=${times[0]}&end=${times[1]}` : ""}`),
    {},
  );
  const href = URL.createObjectURL(await response.blob());
  element("a", { href, download: `mmgp-${kind}-${scene.process.pid}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), MS.remark);
}

$("process").onchange = () => change({ ...DEFAULTS, job: control("process").value, span: choice.span });
$("pause").onclick = () => {
  const scene = choice.range ? null : shown?.scene;
  change({ range: scene ? [scene.start, scene.end] : null, at: null, when: scene ? choice.when : "" });
};
$("filter").oninput = () => change({ filter: control("filter").value });
$("debug").onchange = () => {
  status.switchedAt = Date.now();
  const [headers, body] = [{ "Content-Type": "application/json" }, JSON.stringify({ on: control("debug").checked })];
  request(pathOf(choice.job, "debug"), { method: "PUT", headers, body }).catch(remark);
};
$("report").onclick = () => downloadReport().catch(remark);
matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
addEventListener("resize", redraw);
addEventListener("hashchange", () => change(readChoice()));
document.addEventListener("visibilitychange", () => wake());
follow();
