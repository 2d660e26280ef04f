// Ways out of the page: the rows in view as a file, or as a command that runs them again.

const MAX_COMMAND_CHARS = 100_000;

/** @param {string} name @param {string[]} pieces */
function download(name, pieces) {
  const href = URL.createObjectURL(new Blob(pieces));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** As export.py writes one, so that no text becomes a formula.
 * @param {Value} value */
function csvCell(value) {
  const isFormula = typeof value === "string" && /^([\t\r]|\s*[-=+@\uff1d\uff0b\uff0d\uff20])/.test(value) && !/^ *-\d+(\.\d+)?$/.test(value);
  const text = (isFormula ? "'" : "") + (value ?? "");
  return /[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

/** One word for a shell, with no character that would act on a terminal.
 * @param {string} text */
function quoted(text) {
  if (/^[\w@%+=:,./-]+$/.test(text)) return text;
  if (visible(text) === text && !/[\t\n]/.test(text)) return `'${text.replaceAll("'", "'\\''")}'`;
  const bytes = [...new TextEncoder().encode(text)].map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`);
  return `$'${bytes.join("")}'`;
}

/** A line for each run, or each stage of a pipeline.
 * @param {number[]} rows */
function rerunCommand(rows) {
  const stageOf = QUICK.get("stage") ?? (() => null);
  const byFolder = grouped(rows, (row) => [index.runs[runOf(row)].path, stageOf(row)].filter(Boolean).join("/"));
  return [...byFolder].map(([folder, own]) => {
    const ids = own.map((row) => index.id[row].slice(stageOf(row) ? `${stageOf(row)}: `.length : 0));
    return `batchrun resume ${quoted(folder)} --rerun ${ids.map((id) => quoted(`--only=${id}`)).join(" ")}`;
  }).join("\n");
}

/** @param {number[]} rows in order */
function waysOut(rows) {
  const linesOf = async () => {
    const wanted = new Set(rows);
    const lines = await scan(["rows"], (line, row) => (wanted.has(row) ? line : ""));
    say("");
    return rows.map((row) => lines[row]);
  };
  const csv = async () => {
    const all = (await linesOf()).map((line, at) => flat(line, rows[at]));
    const names = new Set(["id"]);
    for (const fields of all) for (const name in fields) if (!name.endsWith(".mistake")) names.add(name);
    const cells = [[...names], ...all.map((fields) => [...names].map((name) => fields[name]))];
    download("rows.csv", ["\ufeff", ...cells.map((line) => `${line.map(csvCell).join(",")}\r\n`)]);
  };
  const jsonl = async () => download("rows.jsonl", (await linesOf()).map((line) => `${line}\n`));
  const command = () => {
    const text = rerunCommand(rows);
    if (text.length > MAX_COMMAND_CHARS) throw new Error("These are too many for one command. Narrow them, or use resume --rerun --where.");
    const area = /** @type {HTMLTextAreaElement} */ (h("textarea", { readonly: "", rows: 3, "aria-label": "Command" }, text));
    fill(byId("command"), area);
    area.select();
    say(document.execCommand("copy") ? "The command is copied. It asks the model again for each of these rows." : "");
  };
  const first = canReview && h("a.button", { href: address({ job: index.id[rows[0]], review: 1 }), "data-key": "m" }, "Review these (m)");
  return [rows.length > 0 && [first, button("Save CSV", "csv", csv), button("Save JSONL", "jsonl", jsonl), button("Run again…", "rerun", command)], saveMarksButton()];
}
