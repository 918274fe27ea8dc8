// The list of jobs, the chosen one's state, and the banners.
import { $, element, rebuild } from "./dom.js";
import { clock, duration, gpuName, size } from "./format.js";

const LONGEST_WHOLE_COMMAND = 60;
const LONGEST_DIFFERENCE = 120;
const STATES = {
  running: "running",
  finished: "ended",
  failed: "failed",
  killed: "killed",
  gone: "ended",
  faulty: "not understood",
};
const ALLOCATORS = { mmgp: "", simulated: "simulated GPU", pytorch: "PyTorch's allocator" };

/** @param {Summary} process */
const stateOf = (process) => (process.silent_s ? "not responding" : STATES[process.state]);

/**
 * @param {Summary[]} processes
 * @param {Summary | undefined} chosen
 */
export function drawProcesses(processes, chosen) {
  const labels = processes.map((each) => {
    const parts = [
      each.rank === null ? "" : `rank ${each.rank}`,
      `pid ${each.pid}`,
      each.state === "running" && !each.silent_s ? "" : stateOf(each),
      each.failed_at === null ? "" : "ran out of memory",
      shortCommand(
        each.command,
        processes.map((other) => other.command),
      ),
    ];
    return [each.id, parts.filter(Boolean).join(" · ")];
  });
  rebuild($("process"), [labels, chosen?.id], () => [
    chosen ? "" : element("option", { disabled: true, selected: true }, "Pick a job"),
    ...labels.map(([value, label]) => element("option", { value, selected: value === chosen?.id }, label)),
  ]);
  $("process").title = chosen?.command ?? "";
  const badges = chosen ? badgesOf(chosen).filter(([text]) => text) : [];
  rebuild($("badges"), badges, () =>
    badges.map(([text, kind]) => element("span", { className: `badge ${kind}` }, text)),
  );
}

/** @param {Summary} process */
function badgesOf(process) {
  const usesGpu = Object.keys(process.latest).some((name) => name.startsWith("gpu"));
  return [
    [stateOf(process), ["failed", "killed", "faulty"].includes(process.state) ? "bad" : process.silent_s ? "warn" : ""],
    [usesGpu ? ALLOCATORS[process.allocator] : "", "warn"],
    [process.phase && process.phase !== "start" ? `phase: ${process.phase.slice(0, 40)}` : "", ""],
  ];
}

/**
 * Cuts a long command to its program, and to the words in which it differs from others of that program.
 * @param {string} command
 * @param {string[]} commands
 */
function shortCommand(command, commands) {
  if (command.length <= LONGEST_WHOLE_COMMAND) return command;
  /** @type {(text: string) => string[]} */
  const wordsOf = (text) => text.match(/[^ /=,]+[ /=,]*/g) ?? [];
  /** @type {(words: string[]) => string[]} */
  const pairsOf = (words) => words.map((word, at) => `${words[at - 1]}${word}`.trim());
  const words = wordsOf(command);
  const alike = commands
    .map(wordsOf)
    .filter((each) => each[0] === words[0])
    .map((each) => new Set(pairsOf(each)));
  const differs = pairsOf(words).map((pair) => alike.some((other) => !other.has(pair)));
  if (!differs.includes(true)) return `${command.slice(0, LONGEST_WHOLE_COMMAND)}…`;
  const kept = words.map((word, at) => (at === 0 || differs[at] || differs[at + 1] ? word : "\0"));
  return kept.join("").replace(/\0+/g, "… ").slice(0, LONGEST_DIFFERENCE).trim();
}

/**
 * Says what is amiss with a job, or else when the server will end.
 * @param {Summary | undefined} process
 * @param {number | null} endsAt
 */
export function noticeFor(process, endsAt) {
  const silence = process?.silent_s ? duration(process.silent_s) : "";
  // An out-of-memory error has a banner of its own.
  const error = process?.failed_at === null ? process.error : process?.error.replace(/(?<=OutOfMemoryError): .*/s, "");
  const parts = [
    process?.problem,
    error && `The job has failed with ${error.replace(/(?<![.…])$/, ".")}`,
    silence && `The job has said nothing for ${silence}, so these figures are old. It may be stopped, or stuck.`,
    endsAt && `This dashboard ends at ${clock({ started: endsAt }, 0)}, unless you run \`mmgp dashboard\`.`,
  ];
  return parts.filter(Boolean).join(" ");
}

/**
 * @param {Scene | null} scene
 * @param {(gpu: string) => void} show
 */
export function drawFailure(scene, show) {
  const failure = scene?.failures.at(-1);
  $("failure").hidden = !failure;
  if (!scene || !failure) return;
  const when = clock(scene.process, failure.time_s);
  $("failure").classList.toggle("bad", failure.is_fatal);
  rebuild($("failure"), [when, failure], () => [
    element("b", {}, `Out of memory on ${gpuName(failure.device)} at ${when}. `),
    `It asked for ${size(failure.requested)} while ${size(failure.total)} was live.`,
    element("button", { onclick: () => show(failure.device) }, "Show who held it"),
  ]);
}
