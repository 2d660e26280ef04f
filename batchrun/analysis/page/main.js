// Draws what the address asks for, whenever it changes.

const TITLE = document.title;
const search = /** @type {HTMLInputElement} */ (byId("search"));
const main = /** @type {HTMLElement} */ (document.querySelector("main"));
/** The overview is kept while a job is read, so that going back finds it as it was left. */
let drawn = { address: "", rows: everyRow, scroll: 0, row: -1 };
let turn = 0;
let typing = 0;

/** @param {string} text */
function say(text) {
  fill(byId("status"), text);
}

/** @param {string | undefined} key @param {HTMLElement} within */
function keyed(key, within) {
  return /** @type {HTMLElement | null} */ (key ? within.querySelector(`[data-key="${CSS.escape(key)}"]`) : null);
}

/** @param {() => boolean} isLatest */
async function draw(isLatest) {
  const [list, job] = [byId("overview"), byId("job")];
  const focused = /** @type {HTMLElement} */ (document.activeElement);
  const isJob = chosen.has("job");
  const wanted = address({ job: null, run: null, "page.answers": null });
  if (wanted !== drawn.address) {
    const rows = await slice();
    const inOrder = await ordered(rows);
    const [figures, jobs] = isJob ? [] : await Promise.all([overview(rows), jobTable(inOrder)]);
    if (!isLatest()) return;
    // What is in use stays where it is on the screen, though the cards above it change.
    const section = focused.closest("#overview section");
    const top = section?.getBoundingClientRect().top ?? 0;
    fill(byId("slice"), sliceBar(rows));
    fill(byId("figures"), figures);
    fill(byId("table-controls"), sortMenu());
    fill(byId("count"), rows.length ? several(rows.length, "row") : "No job to list.");
    fill(byId("list"), jobs);
    const now = section?.isConnected ? section : section && byId(section.id);
    if (now) scrollBy(0, now.getBoundingClientRect().top - top);
    keyed(focused.dataset.key, list)?.focus({ preventScroll: true });
    if (focused.dataset.key?.startsWith("page.") && top < 0) now?.scrollIntoView();
    drawn = { ...drawn, address: isJob ? "" : wanted, rows: inOrder };
  }
  if (isJob) {
    const row = askedRow();
    const page = await jobPage(row, drawn.rows);
    if (!isLatest()) return;
    if (!list.hidden) drawn.scroll = scrollY;
    drawn.row = row;
    fill(job, page);
  }
  const isReturn = list.hidden && !isJob;
  [list.hidden, job.hidden] = [isJob, !isJob];
  document.title = isJob ? `${visible(shorten(asked("job"), 80))} · ${TITLE}` : TITLE;
  if (isJob) job.querySelector("h1")?.focus({ preventScroll: true });
  if (isJob || isReturn) scrollTo(0, isJob ? 0 : drawn.scroll);
  if (isReturn) keyed(`row ${drawn.row}`, list)?.focus({ preventScroll: true });
}

async function navigate() {
  const mine = ++turn;
  chosen = new URLSearchParams(location.hash.slice(1));
  main.setAttribute("aria-busy", "true");
  const problem = await draw(() => mine === turn).then(() => "", (error) => error.message);
  if (mine !== turn) return;
  say(problem);
  main.setAttribute("aria-busy", "false");
}

search.addEventListener("input", () => {
  main.setAttribute("aria-busy", "true");
  clearTimeout(typing);
  typing = setTimeout(() => {
    // One search is one step of history, however many keys it took.
    history[asked("q") && search.value.trim() ? "replaceState" : "pushState"](null, "", address({ q: search.value.trim() || null }));
    navigate();
  }, 200);
});

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || /** @type {Element} */ (event.target).matches("input, select")) return;
  if (!byId("job").hidden) keyed(event.key, byId("job"))?.click();
  else if (event.key === "/") {
    event.preventDefault();
    search.focus();
  }
});

function arrive() {
  clearTimeout(typing);
  search.value = new URLSearchParams(location.hash.slice(1)).get("q") ?? "";
  navigate();
}

history.scrollRestoration = "manual";
addEventListener("hashchange", arrive);
arrive();
