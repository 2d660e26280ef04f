// Making elements. Text only ever becomes a text node, so it cannot become markup.

const CONTROLS = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const SVG_TAGS = ["svg", "line", "circle", "title"];

/** Characters that would hide or reorder text are written out.
 * @param {string} text */
function visible(text) {
  const code = (/** @type {string} */ c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text.replaceAll("\r\n", "\n").replace(CONTROLS, code);
}

/** @template {Element} T @param {T} node @param {Child[]} children */
function fill(node, ...children) {
  const add = (/** @type {Child} */ child) => {
    if (Array.isArray(child)) child.forEach(add);
    else if (child instanceof Node) node.append(child);
    else if (child || child === 0) node.append(visible(String(child)));
  };
  node.replaceChildren();
  add(children);
  return node;
}

/** @param {string} name a tag, and classes after dots
 * @param {Changes} attributes
 * @param {Child[]} children */
function h(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const space = SVG_TAGS.includes(tag) ? "2000/svg" : "1999/xhtml";
  const node = /** @type {HTMLElement} */ (document.createElementNS(`http://www.w3.org/${space}`, tag));
  if (classes.length) node.setAttribute("class", classes.join(" "));
  for (const [key, value] of Object.entries(attributes)) {
    if (value != null && value !== false) node.setAttribute(key, String(value));
  }
  return fill(node, children);
}

/** @param {string} id */
function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} id @param {string} title @param {Child} controls @param {Child[]} children */
function card(id, title, controls, ...children) {
  return h("section.card", { id }, h("div.controls", {}, h("h2", {}, title), controls), children);
}

/** @param {string} text @param {string} key by which it is found, and pressed if that is a letter @param {() => unknown} act */
function button(text, key, act) {
  const node = h("button", { "data-key": key }, text);
  node.addEventListener("click", () => new Promise((done) => done(act())).catch((error) => say(error.message)));
  return node;
}

/** With the words of the search marked.
 * @param {string} text @returns {Child} */
function marked(text) {
  const words = searched().map((word) => word.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"));
  if (!words.length) return text;
  return text.normalize().split(new RegExp(`(${words.join("|")})`, "iu")).map((part, at) => (at % 2 ? h("mark", {}, part) : part));
}

/** A heading that starts with # is over figures.
 * @param {string[]} headings @param {Child[][]} rows */
function table(headings, rows) {
  const kind = (/** @type {number} */ at) => (headings[at].startsWith("#") ? ".number" : "");
  const head = headings.map((text, at) => h(`th${kind(at)}`, { scope: "col" }, text.replace(/^#/, "")));
  const body = rows.map((cells) => h("tr", {}, cells.map((cell, at) => h(`td${kind(at)}`, {}, cell))));
  return h("div.scroll", {}, h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)));
}

/** A menu that sets a key of the address.
 * @param {string} label
 * @param {string} key
 * @param {string[][]} options value and text
 * @param {Value} chosen */
function menu(label, key, options, chosen) {
  const items = options.map(([value, text]) => h("option", { value, selected: value === String(chosen) }, text ?? value));
  const node = /** @type {HTMLSelectElement} */ (h("select", { "aria-label": label, "data-key": key }, items));
  node.addEventListener("change", () => (location.hash = address({ [key]: node.value })));
  return node;
}

/** One page of a list, and links to the others.
 * @template T @param {T[]} items @param {string} key @param {number} size */
function paged(items, key, size) {
  const pages = Math.ceil(items.length / size);
  const page = Math.max(1, Math.min(pages, Math.floor(Number(asked(key))) || 1));
  const step = (/** @type {string} */ text, /** @type {number} */ to) =>
    to >= 1 && to <= pages ? link({ [key]: to }, text, `${key} ${text}`) : h("span.soft", {}, text);
  const links = [step("Previous", page - 1), h("span", {}, `${count(page)} of ${count(pages)}`), step("Next", page + 1)];
  return {
    shown: items.slice((page - 1) * size, page * size),
    pager: pages > 1 && h("nav.pager", { "aria-label": `Pages of ${key.replace("page.", "")}` }, links),
  };
}
