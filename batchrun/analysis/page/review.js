// A person's marks. The browser keeps them, by run and answer, until they are saved for `batchrun review`.

const MARKS = `batchrun marks ${index.runs[0]?.id} `;
const canReview = index.runs.length === 1;
/** @type {Map<string, Mark>} */
const marks = new Map();
let hasStorage = true;

/** As `Result.review_key` has it.
 * @param {Fields} fields */
function reviewKey(fields) {
  const crc32 = (/** @type {string} */ text) => {
    let crc = -1;
    for (const byte of new TextEncoder().encode(text)) {
      crc ^= byte;
      for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (crc & 1 ? 0xedb88320 : 0);
    }
    return (~crc >>> 0).toString(16).padStart(8, "0");
  };
  return `k${crc32(String(fields.id))}${crc32(`${fields.request_key ?? ""}${fields.output ?? ""}`)}`;
}

/** Each has an entry of its own, so that two tabs lose nothing. One of an answer that was replaced is passed over. */
async function loadMarks() {
  /** @type {Mark[]} */
  let stored = [];
  try {
    stored = Object.keys(localStorage).filter((key) => canReview && key.startsWith(MARKS)).map((key) => JSON.parse(localStorage[key]));
  } catch {
    hasStorage = false;
  }
  const rows = new Map(stored.length ? index.id.map((id, row) => [id, row]) : []);
  for (const mark of stored.sort((a, b) => (rows.get(a.id) ?? 0) - (rows.get(b.id) ?? 0))) {
    const row = rows.get(mark.id);
    const fields = row !== undefined && (await fieldsOf(row).catch(() => null));
    if (fields && reviewKey(fields) === mark.review_key) marks.set(mark.id, mark);
  }
}

/** @param {Mark} mark */
function keepMark(mark) {
  const isEmpty = mark.passed === undefined && !mark.note && !mark.data;
  if (isEmpty) marks.delete(mark.id);
  else marks.set(mark.id, mark);
  try {
    if (isEmpty) localStorage.removeItem(MARKS + mark.id);
    else localStorage.setItem(MARKS + mark.id, JSON.stringify(mark));
  } catch {
    hasStorage = false;
  }
  drawn.address = "";
}

/** @param {number} row */
function markBadge(row) {
  const mark = marks.get(index.id[row]);
  const [outcome, text] = mark?.passed === undefined ? [OK, "noted"] : mark.passed ? [PASSED, "marked right"] : [FAILED, "marked wrong"];
  return mark && [" ", badge(outcome, text)];
}

function saveMarksButton() {
  return marks.size > 0 && button(`Save ${several(marks.size, "mark")} (s)`, "s", async () => {
    await loadMarks();
    download("marks.jsonl", [...marks.values()].map((mark) => `${JSON.stringify(mark)}\n`));
    say(`Next: batchrun review ${quoted(index.runs[0].path)} marks.jsonl`);
  });
}

/** @param {number} row @param {Fields} fields @param {Story} story */
async function reviewCard(row, fields, story) {
  const id = index.id[row];
  const current = () => marks.get(id) ?? { id, review_key: reviewKey(fields) };
  const state = h("div.controls", { role: "status" });
  const show = () => fill(state, markBadge(row) ?? h("span.soft", {}, "not marked"), saveMarksButton(),
    !hasStorage && h("span.notice", {}, "This browser keeps no marks, so save them before you leave."));
  const change = (/** @type {Partial<Mark>} */ changes) => {
    keepMark({ ...current(), ...changes });
    show();
  };
  const { data, review } = parsed(await lineOf(row));
  const textOf = (/** @type {any} */ value) => (typeof value === "string" ? value : value == null ? "" : JSON.stringify(value));
  const names = index.fields.filter((name) => /^data\.[^.]+$/.test(name)).map((name) => name.slice(5));
  const own = data && typeof data === "object" && !Array.isArray(data) ? Object.keys(data) : names.length ? names : ["label"];
  const inputs = own.slice(0, 30).map((name, at) => {
    const value = current().data?.[name] ?? textOf(data?.[name]);
    const known = (index.facets.find((facet) => facet.name === `data.${name}`)?.values ?? []).filter((each) => each !== null);
    const input = /** @type {HTMLInputElement} */ (h("input", { name, list: `known-${at}`, "data-key": at === 0 && "c" }));
    input.value = value;
    const hint = h("small");
    const isNew = () => known.length > 1 && known.length <= 30 && typeof known[0] === "string" && !known.includes(input.value.trim());
    input.addEventListener("input", () => fill(hint, isNew() && "No answer has this label."));
    return { name, input, hint, list: h("datalist", { id: `known-${at}` }, known.slice(0, 100).map((each) => h("option", { value: String(each) }))) };
  });
  /** An earlier review's corrections stand, unless they are typed over. */
  const corrections = () => {
    const earlier = Object.entries(review?.mark.data ?? {}).map(([name, value]) => [name, textOf(value)]);
    const typed = inputs.filter(({ name, input }) => input.value !== textOf(data?.[name]).replace(/[\r\n]/g, "")).map(({ name, input }) => [name, input.value]);
    return { isAny: typed.length > 0, data: earlier.length + typed.length ? Object.fromEntries([...earlier, ...typed]) : undefined };
  };
  for (const { input } of inputs) {
    input.addEventListener("input", () => {
      const { isAny, data } = corrections();
      change({ data, passed: isAny ? false : undefined });
    });
  }
  const note = /** @type {HTMLInputElement} */ (h("input", { name: "note", "data-key": "n" }));
  note.value = current().note ?? review?.mark.note ?? "";
  note.addEventListener("input", () => change({ note: note.value || undefined }));
  const judge = (/** @type {boolean} */ passed) => () => {
    change({ passed: passed && !corrections().isAny, data: corrections().data, note: note.value || undefined });
    keyed("j", byId("job"))?.click();
  };
  const clear = () => {
    change({ passed: undefined, note: undefined, data: undefined });
    navigate();
  };
  const prompt = story.passages.filter(([, title]) => title === "user").at(-1)?.[2];
  show();
  return card("review", "Review", state,
    h("dl.abreast", {}, prompt && fact("Asked", block(prompt)), fact("Answer", block(fields.output ?? fields.error))),
    h("div.controls", {}, inputs.map(({ name, input, hint, list }, at) => h("label", {}, `data.${name}${at ? "" : " (c)"} `, input, list, hint)), h("label", {}, "Note (n) ", note)),
    h("div.controls", {}, button("Right, and next (r)", "r", judge(true)), button("Wrong, and next (w)", "w", judge(false)), button("Unmark (u)", "u", clear)));
}
