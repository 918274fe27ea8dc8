// Names, tags and paths come from the watched job. They reach the page only as text nodes, or through `forPlotly`.

/** @param {string} id */
export const $ = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} id */
export const control = (id) => /** @type {HTMLInputElement} */ ($(id));

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {...(Node | string)} children
 */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/**
 * Leaves an unchanged text alone, so that a selection in it lasts.
 * @param {Element} target
 * @param {string} text
 */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/**
 * Shows a text, or hides its element if it is empty.
 * @param {string} id
 * @param {string} text
 */
export function showText(id, text) {
  setText($(id), text);
  $(id).hidden = !text;
}

/** @param {string} name */
export const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** @param {string} name */
export function swatch(name) {
  const made = element("span", { className: "swatch" });
  made.style.background = `var(--${name})`;
  return made;
}

/**
 * Runs `build` only when `key` has changed, so that a control is not replaced under the pointer.
 * @param {HTMLElement} parent
 * @param {unknown} key
 * @param {() => (Node | string)[]} build
 */
export function rebuild(parent, key, build) {
  const text = JSON.stringify(key);
  if (parent.dataset.key === text) return;
  parent.dataset.key = text;
  parent.replaceChildren(...build());
}

/**
 * @template Value
 * @param {HTMLElement} parent
 * @param {[Value, string][]} choices
 * @param {Value | null} chosen
 * @param {(value: Value) => void} choose
 */
export function tabs(parent, choices, chosen, choose) {
  rebuild(parent, [choices, chosen], () =>
    choices.map(([value, label]) =>
      element("button", { ariaPressed: String(value === chosen), onclick: () => choose(value) }, label),
    ),
  );
}

/**
 * @param {HTMLElement} parent
 * @param {[label: string, fill: string][]} entries
 */
export function legend(parent, entries) {
  rebuild(parent, entries, () => entries.map(([label, fill]) => element("span", {}, swatch(fill), label)));
}

/**
 * @param {HTMLElement} parent
 * @param {[label: string, figure: string, fill?: string][]} entries
 */
export function tiles(parent, entries) {
  const labels = entries.map(([label, , fill]) => [label, fill]);
  rebuild(parent, labels, () =>
    entries.map(([label, , fill]) =>
      element("div", { className: "tile" }, fill ? swatch(fill) : "", label, element("strong", {})),
    ),
  );
  parent.querySelectorAll("strong").forEach((figure, index) => {
    setText(figure, entries[index][1]);
  });
}
