// The index is read at once. Everything else is read when it is needed, a chunk at a time.

/** @type {Index} */
const index = JSON.parse(/** @type {string} */ (byId("part-index").textContent));
const everyRow = index.id.map((_, row) => row);
const patches = new Map(index.patches.map(([row, files, added, removed]) => [row, { files, added, removed, lines: added + removed }]));
/** @type {Map<string, Promise<any>>} */
const remembered = new Map();

/** Only so much is kept, since a run may be larger than a tab's memory.
 * @template T @param {string} key @param {() => Promise<T>} make @returns {Promise<T>} */
function once(key, make) {
  const value = remembered.get(key) ?? make();
  remembered.delete(key);
  remembered.set(key, value);
  if (remembered.size > 100) remembered.delete([...remembered.keys()][0]);
  value.catch(() => remembered.delete(key));
  return value;
}

/** A page on disk may load a script beside it, though it may not fetch a file.
 * @param {string} name @returns {Promise<any>} */
async function readPart(name) {
  if (index.side === null) return JSON.parse(/** @type {string} */ (byId(`part-${name}`).textContent));
  const script = Object.assign(document.createElement("script"), { src: `./${index.side}${name}.js` });
  await new Promise((resolve) => {
    script.onload = script.onerror = resolve;
    document.head.append(script);
  });
  script.remove();
  if ("data" in script) return JSON.parse(/** @type {any} */ (script).data);
  const folder = decodeURIComponent(index.side.split("/")[0]);
  throw new Error(`The jobs' text cannot be read. Keep the folder ${folder} beside this page, or make the page again.`);
}

/** A chunk's stories, or the lines of its rows as results.jsonl has them.
 * @param {string} kind @param {number} chunk @returns {Promise<any[]>} */
async function readChunk(kind, chunk) {
  const part = await readPart(`${kind}-${chunk}`);
  return kind === "rows" ? part.slice(0, -1).split("\n") : part;
}

/** @param {string} kind @param {number} row */
async function entry(kind, row) {
  const chunk = index.starts.findIndex((start) => start > row) - 1;
  return (await once(`${kind}-${chunk}`, () => readChunk(kind, chunk)))[row - index.starts[chunk]];
}

/** @type {(row: number) => Promise<string>} */
const lineOf = async (row) => index.early[row] ?? entry("rows", row);
/** @type {(row: number) => Promise<Fields>} */
const fieldsOf = async (row) => flat(await lineOf(row), row);
/** @type {(row: number) => Promise<Story>} */
const storyOf = (row) => entry("stories", row);

/** A whole number that a browser would round becomes text.
 * @param {string} line */
function parsed(line) {
  /** @type {(key: string, value: any, context?: { source?: string }) => any} */
  const exact = (_, value, context) => (Math.abs(value) >= 2 ** 53 && /^-?\d+$/.test(context?.source ?? "") ? context?.source : value);
  return JSON.parse(line, /[:,[]-?\d{16}|[:,] -?\d{16}/.test(line) ? exact : undefined);
}

/** A row's columns, in which an object's fields have their own, such as metadata.source.site.
 * @param {string} line @param {number} row */
function flat(line, row) {
  /** @type {Fields} */
  const fields = Object.create(null);
  const spread = (/** @type {string} */ name, /** @type {any} */ value) => {
    if (value === null) return;
    if (typeof value !== "object") fields[name] = value;
    else if (!Array.isArray(value)) for (const key in value) spread(`${name}.${key}`, value[key]);
    else if (!["warnings", "artifacts", "parents"].includes(name)) fields[name] = JSON.stringify(value);
    else if (value.length) fields[name] = value.join("\n");
  };
  const columns = parsed(line);
  for (const name in columns) if (name !== "scores") spread(name, columns[name]);
  for (const { name, passed, score, expected, got, note } of columns.scores ?? []) {
    spread(`scores.${name}`, { passed, score: score ?? null, expected: expected ?? null, got: got ?? null, note: note ?? null });
    if (passed === false && /^expect_(exact|number|data)$/.test(name)) {
      fields[`scores.${name}.mistake`] = `expected ${shorten(expected || NONE, 100)}, got ${shorten(got || NONE, 100)}`;
    }
  }
  if (columns.review) fields.reviewed = true;
  if (fields.id !== index.id[row]) fields.stage = index.id[row].split(": ")[0];
  return fields;
}

/** One value from every row.
 * @template T
 * @param {string[]} kinds
 * @param {(line: string, row: number, story: Story) => T} pick
 * @param {() => boolean} isWanted */
async function scan(kinds, pick, isWanted = () => true) {
  /** @type {T[]} */
  const values = new Array(everyRow.length);
  const chunks = index.starts.length - 1;
  let next = 0;
  const work = async () => {
    while (next < chunks) {
      if (!isWanted()) throw new Error("A newer search has begun.");
      const chunk = next++;
      const [first, second] = await Promise.all(kinds.map((kind) => readChunk(kind, chunk)));
      for (let at = 0, row = index.starts[chunk]; at < first.length; at++, row++) values[row] = pick(first[at], row, second?.[at]);
      if (index.side !== null && chunk % 20 === 0 && isWanted()) say(`Reading every job: ${Math.round((100 * next) / chunks)}%`);
    }
  };
  await Promise.all(Array.from({ length: 8 }, work));
  return values;
}

/** @param {number} row */
function runOf(row) {
  return index.groups[index.group[row]].run;
}

/** @template K @param {number[]} rows @param {(row: number) => K} keyOf */
function grouped(rows, keyOf) {
  /** @type {Map<K, number[]>} */
  const groups = new Map();
  for (const row of rows) {
    const key = keyOf(row);
    if (!groups.get(key)?.push(row)) groups.set(key, [row]);
  }
  return groups;
}
