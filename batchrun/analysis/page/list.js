// The table of jobs.

const JOBS_A_PAGE = 50;

/** @param {number[]} rows in order */
async function jobTable(rows) {
  const { shown, pager } = paged(rows, "page.jobs", JOBS_A_PAGE);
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
    const isFirst = at === 0 || index.job[shown[at - 1]] !== index.job[row];
    return h(isFirst ? "tr" : "tr.same", {},
      h("td.id", {}, jobLink(row, index.id[row].replace(/^(.{150}).{2,}(.{150})$/su, "$1…$2"))),
      h("td.outcome", {}, rowBadge(row), isFirst && flaky.has(index.job[row]) && [" ", h("span.badge.flaky", {}, "flaky")], markBadge(row)),
      h("td.text", {}, (await snippet(row, fields)) ?? gist(row, fields)),
      extras.map((name) => h("td.extra", {}, shorten(QUICK.get(name)?.(row) ?? fields[name], 100))),
      patches.size > 0 && h(sorted === "patch_lines" ? "td.number.sorted" : "td.number", {}, patchSize(row)),
      measures.map(([name, , format]) => h(name === sorted ? "td.number.sorted" : "td.number", {}, format(index[name][row]))));
  });
  const head = h("tr", {}, heading("id", "Id"), heading("outcome", "Outcome"), heading("answer", "Answer or error"),
    extras.map((name) => heading(name, name)), patches.size > 0 && heading("patch_lines", "Patch", ".number"),
    measures.map(([name, text]) => heading(name, text, ".number")));
  return rows.length > 0 && [h("div.scroll", {}, h("table", { id: "jobs" }, h("thead", {}, head), h("tbody", {}, await Promise.all(lines)))), pager];
}

/** The answer or the error, after what was wrong with it.
 * @param {number} row @param {Fields} fields */
function gist(row, fields) {
  const missed = index.patterns[index.rules[row]].find(([, passed]) => passed === false)?.[0];
  const of = (/** @type {string} */ side) => fields[`scores.${missed}.${side}`];
  const wanted = Object.keys(fields).find((name) => name.startsWith("expected."));
  const label = (/** @type {string} */ text) => h("span.soft", {}, text);
  const answer = marked(shorten(fields.error ?? fields.output, 300));
  if (wanted) return [label(`expected ${shorten(fields[wanted], 40)}, but: `), answer];
  if (!missed || index.outcome[row] !== MISSED) return answer;
  if (/^expect(?!_rubric)/.test(missed)) {
    const got = /^expect_(number|choice|math|data)/.test(missed) && of("got");
    return [label(`expected ${shorten(of("expected"), 60)}, got `), got ? shorten(got, 300) : answer];
  }
  const reason = missed === "check" ? index.causes[index.cause[row]].text || of("got") : of("note");
  return [label(`${missed}: ${shorten(reason ?? "did not pass", 100)} · `), answer];
}

/** Where the search has its first word, unless the row shows that already.
 * @param {number} row @param {Fields} fields */
async function snippet(row, fields) {
  const [word] = searched();
  const place = (/** @type {string} */ text) => text.normalize().toLowerCase().indexOf(word);
  const start = word ? place(String(fields.error ?? fields.output ?? "")) : 0;
  if (!word || (start >= 0 && start < 30) || place(index.id[row]) >= 0) return null;
  const text = textsOf(fields, await storyOf(row)).find((each) => place(each) >= 0) ?? "";
  const from = Math.max(0, place(text) - 20);
  return text ? [from > 0 && "…", marked(text.normalize().slice(from, from + 300))] : null;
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
