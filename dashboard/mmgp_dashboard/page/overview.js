// The header, the tiles and the list of events.
import { $, clock, element, rebuild, size, swatch } from "./common.js";

const EVENTS_SHOWN = 200;
const STATES = { running: "running", finished: "ended", killed: "killed", gone: "ended", faulty: "not understood" };
const ALLOCATORS = { simulated: "simulated GPU", pytorch: "PyTorch's allocator" };

export const gpusOf = (process) =>
  Object.keys(process.latest).filter((name) => /^gpu\d+\.live$/.test(name)).map((name) => name.split(".")[0]);

export function drawProcesses(processes, chosen) {
  const labels = processes.map((each) => [each.id, [
    each.rank === null ? "" : `rank ${each.rank}`, each.command, `pid ${each.pid}`,
    each.failed_at === null ? "" : "out of memory", each.state === "running" ? "" : STATES[each.state],
  ].filter(Boolean).join(" · ")]);
  rebuild($("process"), [labels, chosen?.id], () =>
    labels.map(([value, label]) => element("option", { value, selected: value === chosen?.id }, label)));
  const badges = !chosen ? [] : [
    [STATES[chosen.state], ["killed", "faulty"].includes(chosen.state) ? "bad" : ""],
    [gpusOf(chosen).length ? ALLOCATORS[chosen.allocator] : "", "warn"],
    [chosen.phase && chosen.phase !== "start" ? `phase: ${chosen.phase.slice(0, 40)}` : "", ""],
  ].filter(([text]) => text);
  rebuild($("badges"), badges, () => badges.map(([text, kind]) => element("span", { className: `badge ${kind}` }, text)));
}

export function drawTiles(process, device) {
  const of = (name) => process.latest[name] ?? 0;
  const gpu = (name) => of(`${device}.${name}`);
  const room = Math.min(gpu("limit"), gpu("total") - gpu("others")) - gpu("reserved");
  const pages = `${device}.paged_out` in process.latest;
  const inPlace = gpu("spilled") - gpu("paged_out");
  const tiles = device ? [
    ["Live", gpu("live"), "live"],
    ["Cached", gpu("reserved") - gpu("live"), "cached"],
    ["Others, context", gpu("others"), "others"],
    [`Free of ${size(gpu("limit"))}`, room],
    (!pages || inPlace > 0) && ["Spilled", inPlace, "spilled"],
    pages && ["Paged out", gpu("paged_out"), "paged"],
    ["RAM", of("ram.resident")],
    ["Pinned RAM", of("ram.pinned"), "pinned"],
  ].filter(Boolean) : [
    ["RAM", of("ram.resident")],
    ["CPU tensors", of("ram.tensors"), "live"],
    ["Cache", of("ram.cache"), "cached"],
    ["The rest", of("ram.rest"), "others"],
  ];
  rebuild($("tiles"), tiles, () => tiles.map(([label, bytes, fill]) =>
    element("div", { className: "tile" }, fill ? swatch(fill) : "", label, element("strong", {}, size(Math.max(bytes, 0))))));
}

export function drawEvents(process, events) {
  const words = $("filter").value.toLowerCase().split(/\s+/);
  const matching = events.filter((event) => words.every((word) => `${event.kind} ${event.text}`.toLowerCase().includes(word)));
  const rows = matching.slice(-EVENTS_SHOWN).reverse().map((event) => (event.row ??= element(
    "tr", { className: event.kind === "oom" ? "oom" : "" },
    element("td", { className: "tight" }, clock(process, event.time_s)),
    element("td", { className: "tight" }, String(event.kind).slice(0, 24)),
    element("td", {}, String(event.text)),
  )));
  const none = element("tr", {}, element("td", { className: "empty" }, events.length ? "No event matches." : "No event yet."));
  $("events").replaceChildren(...(rows.length ? rows : [none]));
  $("events-note").textContent = [
    matching.length > EVENTS_SHOWN ? `the latest ${EVENTS_SHOWN}` : "",
    process.events_skipped ? `${process.events_skipped.toLocaleString()} came too fast or too early to show` : "",
  ].filter(Boolean).join("; ");
}
