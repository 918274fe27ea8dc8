// Who holds memory at one moment: by role, by model and by line, with the advice.
import { $, element, legend, rebuild, setText, showText } from "./dom.js";
import { awayInWords, clock, duration, size } from "./format.js";
import { drawRows } from "./table.js";
import { drawTreemap, OUTSIDE } from "./treemap.js";

const MODELS_SHOWN = 30;
const ROLES = {
  weights: "weights",
  gradients: "gradients",
  optimizer: "optimizer state",
  activations: "saved activations",
  rest: "the rest",
};
/** @type {Record<Holder["role"], string>} */
const BADGES = { ...ROLES, backward: "backward pass", optimizer_step: "optimizer's step", other: "" };

/**
 * @param {Scene} scene
 * @param {string} whyNone
 */
export function drawHolders({ process, view, highest, is_nearby }, whyNone) {
  const phase = view?.phase && view.phase !== "start" ? `, in ${view.phase.slice(0, 40)}` : "";
  const away = view && awayInWords(view.away);
  const total = view ? `${size(view.total)}${away ? ` (${away})` : ""} at ${clock(process, view.time_s)}${phase}` : "";
  setText($("holders-note"), total);
  const higher = highest ? `The tensors reached ${size(highest)} here, but that moment is no longer kept.` : "";
  showText("not-kept", higher || (is_nearby ? "That moment is no longer kept. This is a nearby one of its size." : ""));
  showText("no-holders", view?.total ? "" : view ? "No tensor is live." : whyNone);
  drawAdvice(view?.advice ?? null);
  $("holdings").hidden = !view?.total;
  if (!view?.total) return;
  drawRoles(view);
  drawModels(view);
  drawLines(view);
  drawTreemap(view, `${process.id} ${view.device}`);
}

/** @param {View["advice"]} advice */
function drawAdvice(advice) {
  $("advice").hidden = !advice;
  setText($("advice-text"), advice?.text ?? "");
  showText("advice-code", advice?.code ?? "");
}

/** @param {View} view */
function drawRoles(view) {
  const roles = Object.entries(ROLES).filter(([role]) => view.roles[role]);
  legend(
    $("roles"),
    roles.map(([role, label]) => [`${label} ${size(view.roles[role])}`, role]),
  );
  rebuild($("roles-bar"), view.roles, () =>
    roles.map(([role]) => {
      const part = element("span", {});
      Object.assign(part.style, { background: `var(--${role})`, flexGrow: view.roles[role] / view.total });
      return part;
    }),
  );
}

/** @param {View} view */
function drawModels(view) {
  const roles = Object.entries(ROLES).filter(([role]) => view.models.some((model) => model.roles[role]));
  const isAway = Object.keys(view.away).length > 0;
  const titles = [
    "Size",
    ...roles.map(([, label]) => label[0].toUpperCase() + label.slice(1)),
    ...(isAway ? ["Not in VRAM"] : []),
  ];
  rebuild($("models-head"), titles, () => [
    element("th", {}, "Model"),
    ...titles.map((title) => element("th", { className: "number" }, title)),
  ]);
  const shown = view.models.slice(0, MODELS_SHOWN);
  const rows = shown.map((model) => ({
    key: model.name,
    figures: [
      size(model.bytes),
      ...roles.map(([role]) => (model.roles[role] ? size(model.roles[role]) : "")),
      ...(isAway ? [awayInWords(model.away)] : []),
    ],
    subject: () => [model.name ? element("b", {}, model.name) : OUTSIDE],
  }));
  const rest = remainder(
    view.total,
    shown,
    titles.length,
    view.models.length > shown.length ? "Smaller models, and small tensors" : "Small tensors with no origin",
  );
  drawRows($("models"), [...rows, ...rest], 0);
}

/** @param {View} view */
function drawLines(view) {
  const rows = view.holders.map((holder) => ({
    key: [holder.model, holder.module, holder.line, holder.caller, holder.tags, holder.role],
    figures: [
      size(holder.bytes),
      holder.allocations.toLocaleString(),
      duration(holder.oldest_s),
      awayInWords(holder.away),
    ],
    subject: () => originOf(holder),
  }));
  drawRows($("groups"), [...rows, ...remainder(view.total, view.holders, 4, "Smaller origins, and small tensors")], 3);
}

/**
 * Returns a row for what the listed ones leave of the total, if they leave any.
 * @param {number} total
 * @param {{bytes: number}[]} listed
 * @param {number} columns
 * @param {string} label
 */
function remainder(total, listed, columns, label) {
  const rest = listed.reduce((left, each) => left - each.bytes, total);
  return rest > 0
    ? [{ key: [label], figures: [size(rest), ...Array(columns - 1).fill("")], subject: () => [label] }]
    : [];
}

/**
 * @param {{model: string, module: string, line: string, caller: string, role: Holder["role"], tags?: string[]}} origin
 */
export function originOf({ model, module, line, caller, role, tags = [] }) {
  return [
    element("b", {}, model || OUTSIDE),
    ` ${module} `,
    ...[BADGES[role], ...tags].filter(Boolean).map((text) => element("span", { className: "badge" }, text)),
    element("div", {}, line),
    caller && caller !== line ? element("div", {}, `from ${caller}`) : "",
  ];
}
