// All that a reader chooses is in the address, so history, bookmarks and reloading work.

let chosen = new URLSearchParams();

/** @param {string} key */
function asked(key) {
  return chosen.get(key);
}

/** The present address with changes; null removes a key.
 * @param {Changes} changes */
function address(changes) {
  const next = new URLSearchParams(chosen);
  if (Object.keys(changes).some((key) => /^(is\.|q$|sort$|by$|base$|with$)/.test(key))) {
    for (const key of [...next.keys()]) if (key.startsWith("page.")) next.delete(key);
  }
  for (const [key, value] of Object.entries(changes)) {
    if (value == null) next.delete(key);
    else next.set(key, String(value));
  }
  return `#${next}`;
}

/** @param {Changes} changes
 * @param {Child} text
 * @param {string} [key] by which it keeps the focus when drawn again */
function link(changes, text, key = JSON.stringify(changes)) {
  return h("a", { href: address(changes), "data-key": key }, text);
}

/** A link that is no step of history, so that Back leaves the jobs for their list.
 * @param {HTMLElement} anchor */
function inPlace(anchor) {
  anchor.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    location.replace(/** @type {HTMLAnchorElement} */ (anchor).href);
  });
  return anchor;
}

/** Each column that the rows are sliced on, and its value. */
function filters() {
  return [...chosen].filter(([key]) => key.startsWith("is.")).map(([key, value]) => [key.slice(3), value]);
}

/** @param {number} row @param {Child} text @param {string} [key] */
function jobLink(row, text, key = `row ${row}`) {
  const run = index.runs.length > 1 ? runOf(row) + 1 : null;
  return link({ job: index.id[row], run }, text, key);
}

/** The row that the address names, or -1. A job's id before its variant and sample names its worst row. */
function askedRow() {
  const run = Number(asked("run") ?? 1) - 1;
  const wanted = asked("job");
  const named = everyRow.filter((row) => runOf(row) === run && index.id[row].startsWith(wanted ?? ""));
  const own = named.filter((row) => ["@", "#"].includes(index.id[row][wanted?.length ?? 0]));
  return named.find((row) => index.id[row] === wanted) ?? own.sort((a, b) => index.outcome[a] - index.outcome[b])[0] ?? -1;
}
