// Did it go well, what went wrong, and where? All of it follows the slice.

/** What the rows are sliced on, each with a way out.
 * @param {number[]} rows */
function sliceBar(rows) {
  const change = askedChange();
  const said = change && `${groupName(change.side)} is ${change.kind} than ${groupName(change.base)}`;
  const terms = filters().map(([name, value]) => [`is.${name}`, (name === "change" && said) || `${name}: ${value}`]);
  if (asked("q")) terms.push(["q", `text: ${asked("q")}`]);
  const chips = terms.map(([key, text]) =>
    h("a.chip", { href: address({ [key]: null }), "aria-label": `Remove ${shorten(text, 200)}` }, shorten(text, 60), " ✕"));
  const jump = button("Go to the jobs ↓", "jump", () => {
    byId("listing").scrollIntoView();
    /** @type {HTMLElement | null} */ (document.querySelector("#jobs td a"))?.focus({ preventScroll: true });
  });
  return terms.length > 0 && [h("b", {}, `${count(rows.length)} of ${count(everyRow.length)}`), chips, jump];
}

/** @param {number[]} rows @param {Figures} f */
function headlines(rows, f) {
  // Jobs with no row yet have no columns, so they are in no slice.
  const absent = rows === everyRow ? index.runs.reduce((sum, run) => sum + run.without_row, 0) : 0;
  const counts = f.counts.map((n, outcome) => n + (outcome === PENDING ? absent : 0));
  const total = rows.length + absent;
  const tile = (/** @type {string} */ name, /** @type {Child} */ value, /** @type {Child} */ note, colour = "plain") =>
    h(`div.tile.${colour}`, {}, h("dt", {}, name), h("dd", {}, h("b", {}, value), h("span.soft", {}, note)));
  const bad = (/** @type {string} */ name, /** @type {number} */ outcome, /** @type {string} */ note) =>
    tile(name, count(counts[outcome]), note, counts[outcome] ? tone(outcome) : "plain");
  const shaky = flaky.size && new Set(rows.map((row) => index.job[row]).filter((job) => flaky.has(job))).size;
  const copies = reused.size && rows.filter((row) => reused.has(row)).length;
  const basis = [`${count(f.tokens)} tokens`, copies && `${count(copies)} reused`, f.unpriced && (f.cost === null ? "--price gives one" : `${count(f.unpriced)} with no price`)];
  return h("section.card", { id: "headlines", "aria-label": "Figures" },
    index.runs.length > 1 && h("h2", {}, "The runs together"),
    h("dl.tiles", {},
      tile("Ran", count(total - counts[PENDING]), `of ${count(total)}`),
      bad("Failed", FAILED, "no whole answer"),
      f.checked > 0 && bad("Did not pass", MISSED, "missed a rule"),
      counts[UNDECIDED] > 0 && bad("Undecided", UNDECIDED, "in no pass rate"),
      tile("Pass rate", percent(f.rate), f.checked ? `${count(f.passed)} of ${count(f.checked)} scored` : "nothing was scored"),
      tile("Cost", f.cost === null && f.unpriced ? "no price" : dollars(f.cost), basis.filter(Boolean).join("; ")),
      tile("Median time", seconds(percentile(f.durations, 50)), `95% within ${seconds(percentile(f.durations, 95))}`)),
    outcomeBar(counts),
    h("p.legend", {},
      BEST_FIRST.map((outcome) => counts[outcome] > 0 &&
        h(`span.dot.${tone(outcome)}`, {}, link({ "is.outcome": OUTCOMES[outcome] }, `${count(counts[outcome])} ${OUTCOMES[outcome]}`))),
      shaky > 0 && link({ "is.flaky": true }, h("span.badge.flaky", {}, several(shaky, "flaky job"))),
      absent > 0 && h("span.soft", {}, `Of the pending, ${count(absent)} cannot be listed: they have no row yet.`)));
}

/** Unless the reader has chosen, a rule's misses are sliced by what was given for what. */
function slicedBy() {
  const rules = filters().map(([name, value]) => (name === "cause" ? value.split(": ")[0] : name.replace(/^scores\.(.*)\.passed$/, "$1")));
  const mistakes = rules.map((rule) => `scores.${rule}.mistake`).find((name) => index.fields.includes(name));
  return asked("by") ?? mistakes ?? index.suggested ?? "outcome";
}

/** Groups of rows, the largest first, each over a bar of its size.
 * @template K @param {string} id @param {string} title @param {[K, number[]][]} groups
 * @param {(key: K, rows: number[]) => [outcome: number, label: Child]} describe */
function rankingCard(id, title, groups, describe) {
  const { shown, pager } = paged(groups.sort((a, b) => b[1].length - a[1].length), `page.${id}`, 6);
  const items = shown.map(([key, own]) => {
    const [outcome, label] = describe(key, own);
    const share = (100 * own.length) / groups[0][1].length;
    return h(`li.${tone(outcome)}`, { style: `--share: ${share}%` }, h("b.number", {}, count(own.length)), h("div", {}, label));
  });
  return groups.length > 0 && card(id, title, null, h("ol.causes", {}, items), pager);
}

/** @param {number[]} rows */
function causesCard(rows) {
  const causes = grouped(rows.filter((row) => index.cause[row] >= 0), (row) => index.cause[row]);
  return rankingCard("causes", "What went wrong", [...causes], (cause, [row]) => {
    const [{ reason, text }, outcome] = [index.causes[cause], index.outcome[row]];
    const label = [badge(outcome, reason), " ", text || (outcome === MISSED && "did not pass")];
    return [outcome, link({ "is.cause": causeName(cause) }, label)];
  });
}

/** @param {number[]} rows */
function warningsCard(rows) {
  const inSlice = new Set(index.warnings.length ? rows : []);
  /** @type {[string, number[]][]} */
  const groups = index.warnings.map((warning) => [warning.text, warning.rows.filter((row) => inSlice.has(row))]);
  return rankingCard("warnings", "Warnings", groups.filter(([, own]) => own.length), (text) => [MISSED, link({ "is.warning": text }, text)]);
}

/** @param {number[]} rows */
async function patchesCard(rows) {
  if (!patches.size) return null;
  const values = await labels("patch");
  const groups = grouped(rows, (row) => values[row]);
  const lines = PATCH_SIZES.filter((size) => groups.has(size)).map((size) => {
    const own = groups.get(size) ?? [];
    const f = figuresOf(own);
    return [link({ "is.patch": size }, size), outcomeBar(f.counts), count(own.length), percent(f.rate)];
  });
  return lines.length > 0 && card("patches", "Patches", null, table(["Size", "Outcomes", "#Rows", "#Passed"], lines));
}

/** @param {number[]} rows @param {Figures} whole */
async function slicesCard(rows, whole) {
  const by = slicedBy();
  const values = await labels(by);
  const badShare = (/** @type {number[]} */ own) => own.reduce((n, row) => n + Number(index.outcome[row] <= MISSED), 0) / own.length;
  const groups = [...grouped(rows, (row) => values[row])].map(([label, own]) => /** @type {const} */ ([label, own, badShare(own)]));
  const isNumbers = groups.every(([label]) => label === NONE || /^-?\d[\d.e-]*( to |$)/.test(label));
  const size = (/** @type {string} */ label) => (label === NONE ? Infinity : parseFloat(label));
  groups.sort((a, b) => (isNumbers ? size(a[0]) - size(b[0]) : b[2] - a[2] || b[1].length - a[1].length));
  const { shown, pager } = paged(groups, "page.slices", 8);
  const lines = shown.map(([label, own]) => {
    const f = figuresOf(own);
    return [link({ [`is.${by}`]: label }, shorten(label, 60) || "(empty)"), outcomeBar(f.counts), count(own.length),
      count(f.counts[FAILED]), percent(f.rate), whole.cost === null ? count(f.tokens) : dollars(f.cost)];
  });
  const headings = ["Value", "Outcomes", "#Rows", "#Failed", "#Passed", whole.cost === null ? "#Tokens" : "#Cost"];
  return card("slices", "Slice by", menu("Slice by", "by", columnNames().map((name) => [name]), by), table(headings, lines), pager,
    index.has_more_fields && h("p.soft", {}, "The menus hold only the first 1,000 columns. Search covers all."));
}

/** @param {number[]} rows */
function rulesCard(rows) {
  /** @type {Map<string, number[]>} */
  const rules = new Map();
  /** @type {Map<string, number>} */
  const unread = new Map();
  for (const [pattern, own] of grouped(rows, (row) => index.rules[row])) {
    for (const [name, passed, isUnread, rating] of index.patterns[pattern]) {
      if (rating !== null) continue;
      if (isUnread) unread.set(name, (unread.get(name) ?? 0) + own.length);
      const counts = rules.get(name) ?? OUTCOMES.map(() => 0);
      counts[passed === null ? UNDECIDED : passed ? PASSED : MISSED] += own.length;
      rules.set(name, counts);
    }
  }
  const lines = [...rules].map(([name, counts]) => {
    const decided = counts[PASSED] + counts[MISSED];
    const misses = { [`is.scores.${name}.passed`]: "false" };
    return [name, outcomeBar(counts), counts[MISSED] && link(misses, count(counts[MISSED])),
      ...(unread.size ? [count(unread.get(name) ?? 0)] : []), percent(decided ? counts[PASSED] / decided : null)];
  });
  return rules.size > 0 && card("rules", "Rules", null, table(["Rule", "Answers", "#Missed", ...(unread.size ? ["#Unread"] : []), "#Passed"], lines));
}

/** @param {number[]} rows @param {number[]} tested */
async function overview(rows, tested) {
  const figures = figuresOf(rows);
  const comparison = index.groups.length > 1 && (await comparisonCards(tested));
  const isOneRun = index.runs.length === 1;
  return [
    !isOneRun && comparison,
    headlines(rows, figures),
    isOneRun && comparison,
    h("div.wide.grid", {}, causesCard(rows), await slicesCard(rows, figures)),
    labelsCard(rows),
    h("div.wide.grid", {}, fieldsCard(rows), ratingsCard(rows)),
    h("div.wide.grid", {}, warningsCard(rows), await patchesCard(rows)),
    h("div.grid", {}, rulesCard(rows),
      isOneRun && card("ended", "When jobs ended", null, histogram(rows, index.ended, false)),
      card("durations", "How long they took", null, histogram(rows, index.duration_s, true))),
  ];
}
