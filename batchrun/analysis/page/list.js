// The table of jobs.

/** @param {number[]} rows in order */
async function jobTable(rows) {
  const { shown, pager } = paged(rows, "page.jobs", 50);
  const sort = asked("sort") ?? "";
  const sorted = sort.replace(/^-/, "");
  const measures = /** @type {const} */ ([["tokens", "Tokens", count], ["cost_usd", "Cost", dollars], ["duration_s", "Time", seconds]])
    .filter(([name]) => index[name].some((value) => value !== null));
  const usual = ["id", "outcome", "answer", "patch", "patch_lines", ...measures.map(([name]) => name)];
  const extras = [...new Set([index.runs.length > 1 && "run", asked("by"), sorted])].flatMap((name) => (name && !usual.includes(name) && !name.endsWith(".mistake") ? [name] : []));
  const heading = (/** @type {string} */ name, /** @type {string} */ text, kind = "") => {
    const [first, second] = kind === ".number" ? [`-${name}`, name] : [name, `-${name}`];
    const order = sorted === name && (sort === name ? "ascending" : "descending");
    return h(`th${kind}`, { scope: "col", "aria-sort": order }, link({ sort: sort === first ? second : sort === second ? null : first }, text, `sort ${name}`));
  };
  const lines = shown.map(async (row, at) => {
    const fields = await fieldsOf(row).catch((error) => /** @type {Fields} */ ({ output: error.message }));
    const rule = index.causes[index.cause[row]]?.reason;
    const expected = rule?.startsWith("expect") && fields[`scores.${rule}.expected`];
    const isFirst = at === 0 || index.job[shown[at - 1]] !== index.job[row];
    return h(isFirst ? "tr" : "tr.same", {},
      h("td.id", {}, jobLink(row, index.id[row].replace(/^(.{150}).{2,}(.{150})$/su, "$1…$2"))),
      h("td.outcome", {}, rowBadge(row), isFirst && flaky.has(index.job[row]) && [" ", h("span.badge.flaky", {}, "flaky")]),
      h("td.text", {}, expected && h("span.soft", {}, `expected ${shorten(expected, 40)} · `), shorten(fields.error ?? fields.output, 300)),
      extras.map((name) => h("td.extra", {}, shorten(QUICK.get(name)?.(row) ?? fields[name], 100))),
      patches.size > 0 && h("td.number", {}, patchSize(row)),
      measures.map(([name, , format]) => h("td.number", {}, format(index[name][row]))));
  });
  const head = h("tr", {}, heading("id", "Id"), heading("outcome", "Outcome"), heading("answer", "Answer or error"),
    extras.map((name) => heading(name, name)), patches.size > 0 && heading("patch_lines", "Patch", ".number"),
    measures.map(([name, text]) => heading(name, text, ".number")));
  return rows.length > 0 && [h("div.scroll", {}, h("table", { id: "jobs" }, h("thead", {}, head), h("tbody", {}, await Promise.all(lines)))), pager];
}

/** @param {number} row */
function patchSize(row) {
  const patch = patches.get(row);
  if (!patch) return "-";
  return patch.files ? `+${count(patch.added)} −${count(patch.removed)} in ${several(patch.files, "file")}` : "empty";
}

function sortMenu() {
  const options = [...new Set([...columnNames(), "answer"])].flatMap((name) => [[name, `${name} ↑`], [`-${name}`, `${name} ↓`]]);
  return menu("Order", "sort", [["", "Worst first"], ...options], asked("sort") ?? "");
}
