// Can these labels be trusted? The measures agree with confusion.py, and the tests hold them to that.

const MAX_MATRIX_COLUMNS = 12;
const ANOTHER = "(another)";

/** @template K @param {Iterable<[K, number]>} amounts */
function summed(amounts) {
  /** @type {Map<K, number>} */
  const sums = new Map();
  for (const [key, n] of amounts) sums.set(key, (sums.get(key) ?? 0) + n);
  return sums;
}

/** How many of the rows have each code.
 * @param {number[]} rows @param {number[]} codes @param {number} size */
function tally(rows, codes, size) {
  const counts = new Uint32Array(size);
  for (const row of rows) counts[codes[row] ?? 0]++;
  return counts;
}

/** @param {[expected: string, got: string, n: number][]} cells */
function measuresOf(cells) {
  const [wanted, given] = /** @type {const} */ ([0, 1]).map((side) => summed(cells.map((cell) => [cell[side], cell[2]])));
  const hits = summed(cells.map(([expected, got, n]) => [expected, expected === got ? n : 0]));
  const each = [...wanted.keys()].sort().map((label) => {
    const [support, right, n] = [wanted, hits, given].map((counts) => counts.get(label) ?? 0);
    return { label, support, right, n, precision: right && right / n, recall: right / support, f1: (2 * right) / (n + support) };
  });
  const sum = (/** @type {(label: typeof each[number]) => number} */ of) => each.reduce((total, label) => total + of(label), 0);
  const [total, right, byChance] = [sum((l) => l.support), sum((l) => l.right), sum((l) => l.support * l.n)];
  const kappa = byChance < total ** 2 ? (total * right - byChance) / (total ** 2 - byChance) : null;
  return { each, total, right, kappa, macro: sum((l) => l.f1) / Math.max(1, each.filter((l) => l.label !== ANOTHER).length), columns: [...new Set([...each.map((l) => l.label).filter((label) => label !== ANOTHER), ...given.keys()])] };
}

/** One table in full, for one variant and run, and the figures of the others.
 * @param {number[]} rows */
function labelsCard(rows) {
  if (!index.labels.length) return null;
  const groups = [...grouped(rows, (row) => index.group[row])].sort((a, b) => a[0] - b[0]);
  const tables = index.labels.flatMap(({ name, pairs, codes }) => groups.flatMap(([group, own]) => {
    const cells = [...tally(own, codes, pairs.length)].flatMap((n, at) => (n ? [/** @type {[string, string, number]} */ ([...pairs[at], n])] : []));
    const title = [name, index.groups.length > 1 && groupName(group)].filter(Boolean).join(", ");
    return cells.length ? [{ name, title, cells, ...measuresOf(cells) }] : [];
  }));
  if (!tables.length) return null;
  const shown = tables.find(({ title }) => title === asked("labels")) ?? tables[0];
  const rowsOf = (/** @type {string} */ expected, /** @type {string} */ got, /** @type {Child} */ text) =>
    link({ [`is.labels of ${shown.name}`]: pairName(expected, got) }, text);
  const isMatrix = shown.columns.length <= MAX_MATRIX_COLUMNS;
  const { shown: page, pager } = paged(shown.each, "page.labels", MAX_MATRIX_COLUMNS);
  const lines = page.map(({ label, support, precision, recall, f1 }) => {
    const own = shown.cells.filter(([expected]) => expected === label).sort((a, b) => b[2] - a[2]);
    const answers = isMatrix
      ? shown.columns.map((column) => own.filter(([, got]) => got === column).map(([, got, n]) => rowsOf(label, got, count(n))))
      : [own.filter(([, got]) => got !== label).slice(0, 3).map(([, got, n]) => [rowsOf(label, got, `${count(n)} ${shorten(got, 30)}`), " "])];
    return [shorten(label, 60), ...[precision, recall, f1].map((value) => (label === ANOTHER ? "-" : fixed(value, 3))), count(support), ...answers];
  });
  const overall = tables.slice(0, 50).map(({ title, total, right, macro, kappa }) =>
    [title === shown.title ? h("b", {}, title) : link({ labels: title, "page.labels": null }, title), count(total), percent(right / total), fixed(macro, 3), kappa === null ? "-" : fixed(kappa, 3)]);
  const given = isMatrix ? shown.columns.map((column) => `#→ ${shorten(column, 20)}`) : ["Taken for"];
  return card("labels", "Labels", null, table(["By", "#Rows", "#Right", "#Macro F1", "#Kappa"], overall),
    table(["Expected", "#Precision", "#Recall", "#F1", "#Support", ...given], lines), pager);
}

/** How often each label was given, and each number's mean.
 * @param {number[]} rows */
function fieldsCard(rows) {
  const lines = index.facets.filter(({ name }) => name.startsWith("data")).flatMap(({ name, values, codes }) => {
    const counts = [...tally(rows, codes, values.length)].map((n, at) => ({ value: values[at], n })).filter(({ value, n }) => n && value !== null);
    const numbers = counts.filter(({ value }) => typeof value === "number");
    const mean = numbers.reduce((sum, { value, n }) => sum + Number(value) * n, 0) / numbers.reduce((sum, { n }) => sum + n, 0);
    const isOfLabels = values.length <= 13 || (!numbers.length && values.length <= everyRow.length / 2);
    const common = counts.sort((a, b) => b.n - a.n).slice(0, isOfLabels ? 12 : 0);
    const said = [numbers.length > 0 && h("span", {}, `mean ${Number(mean.toPrecision(6))}`),
      common.map(({ value, n }) => link({ [`is.${name}`]: value }, `${count(n)} ${shorten(value, 40)}`)), isOfLabels && counts.length > 12 && link({ by: name }, "…")];
    return numbers.length || common.length ? [[name, h("div.legend", {}, said)]] : [];
  });
  return lines.length > 0 && card("given", "Fields of the answers", null, table(["Field", "Values"], lines));
}

/** @param {number[]} rows */
function ratingsCard(rows) {
  const patterns = tally(rows, index.rules, index.patterns.length);
  const rated = index.patterns.flatMap((rules, at) => rules.flatMap(([name, , , rating]) => (rating !== null && patterns[at] ? [{ name, rating, n: patterns[at] }] : [])));
  const lines = [...new Set(rated.map(({ name }) => name))].map((name) => {
    const counts = summed(rated.filter((each) => each.name === name).map(({ rating, n }) => [rating, n]));
    const mean = [...counts].reduce((sum, [rating, n]) => sum + rating * n, 0) / [...counts.values()].reduce((a, b) => a + b);
    return [name, fixed(mean, 3), ...[0, 1, 2, 3, 4].map((step) => counts.has(step / 4) && link({ [`is.scores.${name}.got`]: step + 1 }, count(counts.get(step / 4) ?? 0)))];
  });
  return lines.length > 0 && card("ratings", "The judge's ratings", null, table(["Criterion", "#Mean score", "#1", "#2", "#3", "#4", "#5"], lines));
}
