// The page's state, and its traffic with the server.
import { drawChart } from "./chart.js";
import { $, clock, element, rebuild, size, tabs } from "./common.js";
import { drawHolders } from "./holders.js";
import { drawEvents, drawProcesses, drawTiles, gpusOf } from "./overview.js";
import { drawPages } from "./pages.js";

const NO_ANSWER = "The dashboard does not answer. This is its last state, and the page keeps trying.";
const EVENTS_KEPT = 2000;
const SPANS = [[60, "1 min"], [600, "10 min"], [3600, "1 hour"], [0, "All"]];
const MS = { chart: 1000, holders: 1000, retry: 1000, silence: 8000, remark: 6000, switching: 1500 };

const state = {
  processes: [], id: "", device: "", memory: "vram", moment: "now", span: 600,
  frozen: null, // The range of time, while paused or zoomed.
  events: [], holdings: null, endsAt: null, trouble: "", remark: "", switchedAt: 0,
};
const chosen = () => state.processes.find((each) => each.id === state.id);
const gpu = () => (gpusOf(chosen()).includes(state.device) ? state.device : gpusOf(chosen())[0]);
const url = (what, id = state.id) => `api/processes/${encodeURIComponent(id)}/${what}`;

async function request(what, options) {
  const response = await fetch(url(what), options);
  if (!response.ok) throw new Error((await response.json().catch(() => ({}))).detail ?? response.statusText);
  return response;
}

function change(values) {
  Object.assign(state, values);
  drawOverview();
  drawHoldings();
  chart.soon();
  holdings.soon();
}

function remark(error) {
  change({ remark: error.message });
  setTimeout(() => change({ remark: "" }), MS.remark);
}

let stream = null;
let watchdog = 0;

function listen() {
  stream?.close();
  stream = new EventSource(`api/stream?process=${encodeURIComponent(state.id)}`);
  const retryIn = (ms) => {
    clearTimeout(watchdog);
    watchdog = setTimeout(() => {
      state.trouble ||= NO_ANSWER;
      drawOverview();
      listen();
    }, ms);
  };
  let isFirst = true;
  retryIn(MS.silence);
  stream.onmessage = (message) => {
    retryIn(MS.silence);
    if (isFirst) state.events = [];
    hear(JSON.parse(message.data), isFirst);
    isFirst = false;
  };
  stream.onerror = async () => {
    stream.close();
    retryIn(MS.retry);
    const status = await fetch("api/processes").then((response) => response.status, () => 0);
    state.trouble = status === 401 ? "The dashboard has been started anew. Open the URL that it has printed." : NO_ANSWER;
    drawOverview();
  };
}

function hear(update, isFirst) {
  const failedBefore = chosen()?.failed_at;
  Object.assign(state, { processes: update.processes, endsAt: update.ends_at, trouble: "" });
  if (!chosen() && state.processes.length) {
    const newest = [...state.processes].sort((one, other) => other.started - one.started);
    const running = newest.filter((each) => each.state === "running");
    return choose((running.find((each) => !each.rank) ?? running[0] ?? newest[0]).id);
  }
  state.events = [...state.events, ...update.events].slice(-EVENTS_KEPT);
  if (chosen() && (isFirst || (update.events.length && !state.frozen))) drawEvents(chosen(), state.events);
  drawOverview();
  if (chosen() && chosen().failed_at !== failedBefore) change({ moment: "failure", memory: "vram" });
}

function choose(id) {
  state.id = id;
  const hasDiedOfIt = chosen().failed_at !== null && chosen().state !== "running";
  change({ frozen: null, events: [], holdings: null, memory: "vram", moment: hasDiedOfIt ? "failure" : "now" });
  listen();
}

function drawOverview() {
  const process = chosen();
  const ending = state.endsAt ? `The job has crashed. The dashboard stays until ${clock({ started: state.endsAt }, 0)}.` : "";
  $("notice").textContent = state.trouble || state.remark || process?.problem || ending;
  $("notice").hidden = !$("notice").textContent;
  $("nobody").hidden = Boolean(process || state.trouble);
  for (const part of [document.querySelector("main"), $("process"), $("report")]) part.hidden = !process;
  drawProcesses(state.processes, process);
  if (!process) return;
  const gpus = gpusOf(process);
  tabs($("devices"), gpus.length > 1 ? gpus.map((each) => [each, `GPU ${each.slice(3)}`]) : [], gpu(), (device) => change({ device }));
  tabs($("spans"), SPANS, state.frozen ? null : state.span, (span) => resume({ span }));
  $("pause").ariaPressed = String(Boolean(state.frozen));
  $("pause").textContent = state.frozen ? "Resume" : "Pause";
  $("chart-note").textContent = gpus.length ? "Drag to zoom." : "No GPU is in use, so this is the RAM alone. Drag to zoom.";
  $("debug").disabled = process.state !== "running" || !state.holdings?.views.length;
  if (Date.now() - state.switchedAt > MS.switching) $("debug").checked = process.debugging;
  if (!state.frozen) drawTiles(process, gpu());
}

function resume(values) {
  change({ frozen: null, ...values });
  drawEvents(chosen(), state.events);
}

const shownMemory = () => (gpu() ? state.memory : "ram");

function drawHoldings() {
  const process = chosen();
  if (!process) return;
  const views = state.holdings?.views ?? [];
  const failure = views.find((view) => view.when === "failure");
  const device = shownMemory() === "ram" ? "ram" : gpu();
  const moments = [["now", process.state === "running" ? "Now" : "At the end"], ["peak", "At the peak"]];
  if (failure && device !== "ram") moments.push(["failure", "At the failure"]);
  const moment = moments.some(([name]) => name === state.moment) ? state.moment : "now";
  const view = moment === "failure" ? failure : views.find((each) => each.device === device && each.when === moment);
  tabs($("memories"), gpu() ? [["vram", "VRAM"], ["ram", "RAM"]] : [], state.memory, (memory) => change({ memory }));
  tabs($("moments"), moments, moment, (name) => change({ moment: name }));
  $("holders-note").textContent = view ? `${size(view.total)} at ${clock(process, view.time_s)}` : "";
  const needsOurs = "This needs mmgp's allocator: call mmgp.install() before the first use of CUDA.";
  const noGpu = gpu() ? (process.allocator === "pytorch" ? needsOurs : "Nothing is known yet.") : "No GPU is in use.";
  drawHolders(view, device === "ram" ? "No large CPU tensor has come from mmgp's RAM allocator." : noGpu);
  drawPages(state.holdings?.maps.find((map) => map.device === gpu()), noGpu);

  $("failure").hidden = !failure;
  const show = () => {
    change({ moment: "failure", memory: "vram", device: failure.device });
    $("holders").scrollIntoView({ behavior: "smooth" });
  };
  rebuild($("failure"), [state.id, failure?.time_s], () => (!failure ? [] : [
    element("b", {}, `Out of memory on GPU ${failure.device.slice(3)} at ${clock(process, failure.time_s)}. `),
    `It asked for ${size(failure.requested)} while ${size(failure.total)} was live.`,
    element("button", { onclick: show }, "Show who held it"),
  ]));
}

function timeRange() {
  const end = chosen().latest.t ?? 0;
  return state.frozen ?? [state.span ? Math.max(end - state.span, 0) : 0, end + 0.3];
}

// Runs `job` again and again, never twice at once, and rests while the tab is hidden. The stream reports failures.
function repeat(ms, job) {
  let [isWanted, wake] = [false, () => {}];
  (async () => {
    for (;;) {
      const isAsked = isWanted;
      isWanted = false;
      if (chosen() && !document.hidden) await job(isAsked).catch((error) => state.trouble || console.warn(error));
      if (!isWanted) await new Promise((resolve) => setTimeout((wake = resolve), ms));
    }
  })();
  return { soon: () => wake((isWanted = true)) };
}

let isDragging = false;
let chartedUntil = 0;

const chart = repeat(MS.chart, async (isAsked) => {
  const [process, range] = [chosen(), timeRange()];
  const hasMovedAPixel = range[1] - chartedUntil > (range[1] - range[0]) / $("chart").clientWidth;
  if (!isAsked && (state.frozen || !hasMovedAPixel)) return;
  const series = await (await request(`series?start=${range[0]}&end=${range[1]}&points=500`)).json();
  if (process.id !== state.id || (isDragging && !isAsked)) return;
  chartedUntil = range[1];
  drawChart(process, gpu(), series, range, (frozen) => change({ frozen }));
});

const holdings = repeat(MS.holders, async () => {
  if (state.frozen && state.holdings) return;
  const id = state.id;
  const fresh = await (await request("holders")).json();
  if (id !== state.id || JSON.stringify(fresh) === JSON.stringify(state.holdings)) return;
  state.holdings = fresh;
  drawHoldings();
});

$("chart").addEventListener("pointerdown", () => (isDragging = true));
addEventListener("pointerup", () => (isDragging = false));
$("process").onchange = (event) => choose(event.target.value);
$("pause").onclick = () => (state.frozen ? resume({}) : change({ frozen: timeRange() }));
$("filter").oninput = () => drawEvents(chosen(), state.events);
$("debug").onchange = (event) => {
  state.switchedAt = Date.now();
  const body = JSON.stringify({ on: event.target.checked });
  request("debug", { method: "PUT", headers: { "Content-Type": "application/json" }, body }).catch(remark);
};
$("report").onclick = () => request(`report?kind=${shownMemory()}`).then(async (response) => {
  const href = URL.createObjectURL(await response.blob());
  element("a", { href, download: `mmgp-${shownMemory()}-${chosen().pid}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), MS.remark);
}).catch(remark);
matchMedia("(prefers-color-scheme: dark)").onchange = () => change({});
addEventListener("resize", drawHoldings);
listen();
