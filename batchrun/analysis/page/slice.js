// Which rows the address asks for, and in what order. Every row counts, and all of its text.

const MAX_NUMBERS = 30;
const PATCH_SIZES = ["nothing changed", "under 10 lines", "10 to 99 lines", "100 to 999 lines", "1,000 lines or more"];
// Digests and times would match a search for almost any number.
const NOT_SEARCHED = /^(run_id|fingerprint|request_key|score_key|started_at|trace|reused_from|review\.mark\.at)$|\.mistake$/;
const [flaky, reused] = [new Set(index.flaky), new Set(index.reused)];

/** The columns that need no chunk.
 * @type {Map<string, (row: number) => Value>} */
const QUICK = new Map(Object.entries(/** @type {Record<string, (row: number) => Value>} */ ({
  outcome: (row) => OUTCOMES[index.outcome[row]],
  cause: (row) => causeName(index.cause[row]),
  flaky: (row) => flaky.has(index.job[row]),
  run: (row) => index.runs[runOf(row)].name,
  variant: (row) => index.groups[index.group[row]].variant,
  id: (row) => index.id[row],
  tokens: (row) => index.tokens[row],
  cost_usd: (row) => index.cost_usd[row],
  duration_s: (row) => index.duration_s[row],
  patch_lines: (row) => patches.get(row)?.lines,
  patch: (row) => {
    const patch = patches.get(row);
    return patch && PATCH_SIZES[patch.files && Math.min(4, String(patch.lines).length)];
  },
})));
for (const { name, values, codes } of index.facets) QUICK.set(name, (row) => values[codes[row]]);
for (const { name, pairs, codes } of index.labels) QUICK.set(`labels of ${name}`, (row) => pairs[codes[row]] && pairName(...pairs[codes[row]]));

/** @param {string} expected @param {string} got */
function pairName(expected, got) {
  return `expected ${expected}, got ${got}`;
}

/** @param {number} cause */
function causeName(cause) {
  const { reason, text } = index.causes[cause] ?? {};
  return text ? `${reason}: ${text}` : reason;
}

/** The names for a menu. */
function columnNames() {
  const isOwn = (/** @type {string} */ name) => name.startsWith("metadata.");
  const always = ["outcome", "cause", "flaky", "tokens", ...(index.runs.length > 1 ? ["run"] : []), ...(patches.size ? ["patch", "patch_lines"] : [])];
  return [...index.fields.filter(isOwn), ...[...always, ...index.fields.filter((name) => !isOwn(name))].sort()];
}

/** @param {string} name @returns {Promise<Value[]>} */
function column(name) {
  const quick = QUICK.get(name);
  const pick = (/** @type {Fields} */ fields) => (name === "answer" ? fields.error ?? fields.output : fields[name]);
  return once(`column ${name}`, async () => (quick ? everyRow.map(quick) : scan(["rows"], (line, row) => pick(flat(line, row)))));
}

/** A column's values as text. Many different numbers fall into ranges.
 * @param {string} name */
function labels(name) {
  return once(`labels ${name}`, async () => {
    const values = await column(name);
    const numbers = /** @type {number[]} */ (values.filter((value) => typeof value === "number"));
    if (new Set(numbers).size <= MAX_NUMBERS) return values.map((value) => String(value ?? NONE));
    const sorted = Float64Array.from(numbers).sort();
    const lows = [...new Set([0, 1, 2, 3, 4, 5, 6, 7].map((n) => sorted[Math.floor((n * sorted.length) / 8)]))];
    const highs = lows.map((_, at) => sorted[(at + 1 < lows.length ? sorted.indexOf(lows[at + 1]) : sorted.length) - 1]);
    const ranges = lows.map((low, at) => (low === highs[at] ? `${low}` : `${low} to ${highs[at]}`));
    return values.map((v) => (typeof v === "number" ? ranges[highs.findIndex((high) => v <= high)] : String(v ?? NONE)));
  });
}

/** The words of the search. Quotes make a phrase. */
function searched() {
  return [...(asked("q") ?? "").normalize().toLowerCase().matchAll(/"([^"]+)"|\S+/g)].map((found) => found[1] ?? found[0]);
}

/** All that a search covers, with the answer first.
 * @param {Fields} fields @param {Story} story */
function textsOf(fields, story) {
  const texts = [String(fields.output ?? ""), ...story.passages.flatMap(([style, title, text]) => (style === "call" ? [title, text] : [text]))];
  for (const file of story.files) texts.push(file.name, file.text ?? "");
  for (const name in fields) {
    const isText = typeof fields[name] === "string" ? !NOT_SEARCHED.test(name) : /^(meta)?data\b/.test(name);
    if (isText && name !== "output") texts.push(String(fields[name]));
  }
  return texts;
}

/** Whether each row has all the words.
 * @param {string} query */
function matches(query) {
  const words = searched();
  const hasWords = (/** @type {string} */ line, /** @type {number} */ row, /** @type {Story} */ story) => {
    const text = [index.id[row], ...textsOf(flat(line, row), story)].join("\n").normalize().toLowerCase();
    return words.every((word) => text.includes(word));
  };
  return once(`search ${query}`, () => scan(["rows", "stories"], hasWords, () => asked("q") === query));
}

/** The rows in view, and those whose jobs are tested. Only a side's losses or wins would be no fair test. */
function slice() {
  const [terms, query, sort] = [filters(), asked("q"), asked("sort")];
  return once(JSON.stringify([terms, query, sort]), async () => {
    let tested = everyRow;
    for (const [name, wanted] of terms.filter(([name]) => name !== "change")) {
      // A row may have several warnings, so they are no column.
      const warned = name === "warning" && new Set(index.warnings.find(({ text }) => text === wanted)?.rows);
      const values = warned ? [] : await labels(name);
      tested = tested.filter((row) => (warned ? warned.has(row) : values[row] === wanted));
    }
    const found = query && (await matches(query));
    if (found) tested = tested.filter((row) => found[row]);
    const rows = changed(tested);
    const inOrder = await ordered(rows, sort);
    const wanted = query?.replace(/^"(.*)"$/, "$1").toLowerCase();
    const isNamed = (/** @type {number} */ row) => [index.id[row], index.id[row].replace(/[@#].*/s, "")].some((id) => id.toLowerCase() === wanted);
    const named = new Set(query && !sort ? inOrder.filter(isNamed) : []);
    return { rows, tested, inOrder: named.size ? [...named, ...inOrder.filter((row) => !named.has(row))] : inOrder };
  });
}

/** Unless a column is chosen, the worst jobs come first, each with its rows together.
 * @param {number[]} rows @param {string | null} sort */
async function ordered(rows, sort) {
  if (!sort) {
    const worst = new Uint8Array(index.jobs).fill(PASSED);
    for (const row of rows) {
      if (index.outcome[row] <= PENDING) worst[index.job[row]] = Math.min(worst[index.job[row]], index.outcome[row]);
    }
    const keys = new Float64Array(rows.length);
    rows.forEach((row, at) => {
      // One number holds the whole order, since numbers sort many times faster than by a function.
      const side = (worst[index.job[row]] * index.jobs + index.job[row]) * index.groups.length + index.group[row];
      keys[at] = (side * OUTCOMES.length + index.outcome[row]) * everyRow.length + row;
    });
    keys.sort();
    return rows.map((_, at) => keys[at] % everyRow.length);
  }
  const direction = sort.startsWith("-") ? -1 : 1;
  const name = sort.replace(/^-/, "");
  const values = name === "outcome" ? index.outcome : await column(name);
  const byText = new Intl.Collator("en", { numeric: true }).compare;
  return [...rows].sort((a, b) => {
    const [x, y] = [values[a], values[b]];
    if (x == null || y == null) return Number(x == null) - Number(y == null);
    return direction * (typeof x === "number" && typeof y === "number" ? x - y : byText(String(x), String(y)));
  });
}
