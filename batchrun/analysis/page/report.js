"use strict";
const PAGE = 100;
const OUTCOMES = [["failed", "failed"], ["did not pass", "missed"], ["pending", "pending"], ["ok", "ok"]];
const byId = (id) => document.getElementById(id);
const rows = JSON.parse(byId("rows").textContent);
const sorters = [...document.querySelectorAll("#jobs th button")];
const collator = new Intl.Collator(undefined, { numeric: true });
const view = { key: null, direction: 1, limit: PAGE };

// Text is only ever set through textContent, so it cannot become markup.
function element(tag, className, text = "") {
  const node = document.createElement(tag);
  node.className = className;
  node.textContent = text;
  return node;
}

function badge(row) {
  const [label, tone] = OUTCOMES[row.outcome];
  return element("span", `badge ${tone}`, tone === "failed" ? row.reason : row.passed ? "passed" : label);
}

const formats = {
  steps: String,
  tokens: (value) => value.toLocaleString("en"),
  cost: (value) => `$${value.toFixed(value && value < 0.001 ? 6 : 4)}`,
  seconds: (value) => (value < 1 ? `${Math.round(value * 1000)} ms` : `${value.toFixed(1)} s`),
};

function cell(row, key) {
  if (key in formats) return element("td", "number", row[key] === null ? "-" : formats[key](row[key]));
  if (key !== "outcome") return element("td", key, row[key]);
  const node = element("td", "");
  node.append(badge(row));
  return node;
}

function tableRow(row) {
  const node = element("tr", "");
  node.tabIndex = 0;
  node.append(...sorters.map((button) => cell(row, button.dataset.key)));
  node.addEventListener("click", () => openJob(row));
  node.addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    openJob(row);
  });
  return node;
}

function compare(a, b) {
  const [x, y] = [a[view.key] ?? -1, b[view.key] ?? -1];
  return view.direction * (typeof x === "string" ? collator.compare(x, y) : x - y);
}

function draw() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const outcome = byId("filter").value;
  const found = rows.filter((row) => {
    row.words ??= [row.id, row.reason, row.text, row.metadata, row.model].join(" ").toLowerCase();
    return (outcome === "" || row.outcome === Number(outcome)) && words.every((word) => row.words.includes(word));
  });
  if (view.key) found.sort(compare);
  const shown = found.slice(0, view.limit);
  document.querySelector("#jobs tbody").replaceChildren(...shown.map(tableRow));
  byId("count").textContent = `Showing ${shown.length.toLocaleString("en")} of ${found.length.toLocaleString("en")}. Click a job for its conversation.`;
  byId("more").hidden = shown.length === found.length;
}

function openJob(row) {
  const absence = row.started ? "This conversation is left out of the report; batchrun show has it." : "This job has not run.";
  const passages = row.conversation ?? [["note", absence, row.text]];
  const metadata = row.metadata ? [["note", "metadata", row.metadata]] : [];
  byId("job-id").replaceChildren(row.id, badge(row));
  byId("conversation").replaceChildren(...[...passages, ...metadata].map(([style, title, text]) => {
    const node = element("section", `passage ${style}`);
    node.append(element("h2", "", title), element("div", "", text));
    return node;
  }));
  byId("job").showModal();
  byId("job").scrollTop = 0;
}

for (const button of sorters) {
  button.addEventListener("click", () => {
    const key = button.dataset.key;
    view.direction = view.key === key ? -view.direction : key in formats ? -1 : 1;
    view.key = key;
    sorters.forEach((other) => other.parentNode.removeAttribute("aria-sort"));
    button.parentNode.setAttribute("aria-sort", view.direction > 0 ? "ascending" : "descending");
    draw();
  });
}
for (const id of ["search", "filter"]) {
  byId(id).addEventListener("input", () => { view.limit = PAGE; draw(); });
}
byId("more").addEventListener("click", () => { view.limit += 5 * PAGE; draw(); });
draw();
