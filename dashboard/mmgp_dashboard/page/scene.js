// Draws one answer of the server's, with the controls as they were when it was asked for.
import { $, control, setText, tabs } from "./dom.js";
import { drawEvents } from "./events.js";
import { clock, gpuName } from "./format.js";
import { drawFailure } from "./header.js";
import { drawHolders } from "./holders.js";
import { drawLeaks } from "./leaks.js";
import { drawPages } from "./pages.js";
import { drawTiles } from "./parts.js";
import { drawTraffic } from "./traffic.js";

/** @import { Choice } from "./choice.js" */

/** @type {[number, string][]} */
const SPANS = [
  [60, "1 min"],
  [600, "10 min"],
  [3600, "1 hour"],
  [0, "All"],
];
const NEEDS_OURS = "This needs mmgp's allocator: call mmgp.install() before the first use of CUDA.";

/**
 * @param {Scene} scene
 * @param {Choice} choice
 * @param {(values: Partial<Choice>) => void} change
 */
export function drawScene(scene, choice, change) {
  const noGpu = !scene.gpu
    ? "No GPU is in use."
    : scene.process.allocator === "pytorch"
      ? NEEDS_OURS
      : "No holder of this time is known.";
  const showsRam = !scene.gpu || choice.memory === "ram";
  drawControls(scene, choice, change);
  drawFailure(scene, (gpu) => {
    change({ gpu, memory: "vram", when: "failure" });
    $("holders").scrollIntoView({ behavior: "smooth" });
  });
  drawTiles(scene);
  drawHolders(scene, showsRam ? "No large CPU tensor has come from mmgp's RAM allocator." : noGpu);
  drawLeaks(scene);
  drawTraffic(scene);
  drawPages(scene.present?.map ?? null, scene.present ? noGpu : "Only the latest map of the pages is kept.");
  drawEvents(scene, choice);
}

/**
 * @param {Scene} scene
 * @param {Choice} choice
 * @param {(values: Partial<Choice>) => void} change
 */
function drawControls(scene, choice, change) {
  const { process, gpu, gpus } = scene;
  const isLive = process.state === "running" && !process.silent_s && !choice.range;
  tabs($("devices"), gpus.length > 1 ? gpus.map((each) => [each, gpuName(each)]) : [], gpu, (picked) =>
    change({ gpu: picked }),
  );
  tabs($("spans"), SPANS, choice.range ? null : choice.span, (span) => change({ span, range: null, at: null }));
  tabs(
    $("memories"),
    gpu
      ? [
          ["vram", "VRAM"],
          ["ram", "RAM"],
        ]
      : [],
    choice.memory,
    (memory) => change({ memory }),
  );
  /** @type {[string, string][]} */
  const moments = [
    ["now", choice.range ? "At the range's end" : process.state === "running" ? "Now" : "At the end"],
    ["peak", choice.range ? "At the range's peak" : "At the peak"],
  ];
  if (choice.memory === "vram" && scene.failures.some((each) => each.device === gpu))
    moments.push(["failure", "At the failure"]);
  tabs($("moments"), moments, scene.when, (when) => change({ when }));
  $("pause").ariaPressed = String(Boolean(choice.range));
  setText($("pause"), choice.range ? "Resume" : "Pause");
  const subject = gpus.length > 1 && gpu ? gpuName(gpu) : "";
  const time = isLive || !("t" in scene.sample) ? "" : `As of ${clock(process, scene.sample.t)}`;
  setText($("tiles-note"), [subject, time].filter(Boolean).join(". "));
  const hint = choice.range ? "Double-click to go back." : "Click for a moment, or drag to zoom.";
  setText($("chart-note"), gpu ? hint : `No GPU is in use, so this is the RAM alone. ${hint}`);
  control("debug").disabled = process.state !== "running" || !scene.view;
}
