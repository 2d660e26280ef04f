// Draws what the address asks for, whenever it changes.

const TITLE = document.title;
const search = /** @type {HTMLInputElement} */ (byId("search"));
const main = /** @type {HTMLElement} */ (document.querySelector("main"));
/** The overview is kept while a job is read, so that going back finds it as it was left. */
const drawn = { address: "", scroll: 0, row: -1 };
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
async function drawOverview(isLatest) {
  const list = byId("overview");
  const wanted = address({});
  if (wanted !== drawn.address) {
    const { rows, inOrder } = await slice();
    const [figures, jobs] = await Promise.all([overview(rows), jobTable(inOrder)]);
    if (!isLatest()) return;
    const focused = /** @type {HTMLElement} */ (document.activeElement);
    const section = focused.closest("#overview section");
    const top = section?.getBoundingClientRect().top ?? 0;
    fill(byId("slice"), sliceBar(rows));
    fill(byId("figures"), figures);
    fill(byId("table-controls"), sortMenu());
    fill(byId("count"), rows.length ? several(rows.length, "row") : "No job to list.");
    fill(byId("list"), jobs);
    drawn.address = wanted;
    // What is in use keeps the focus and its place on the screen, though the cards above it change.
    const now = section && byId(section.id);
    if (now) scrollBy(0, now.getBoundingClientRect().top - top);
    if (focused.dataset.key?.startsWith("page.") && top < 0) now?.scrollIntoView();
    if (!focused.isConnected) (keyed(focused.dataset.key, list) ?? (now ?? list).querySelector("a"))?.focus({ preventScroll: true });
  }
  if (list.hidden) {
    [list.hidden, byId("job").hidden, document.title] = [false, true, TITLE];
    scrollTo(0, drawn.scroll);
    keyed(`row ${drawn.row}`, list)?.focus({ preventScroll: true });
  }
}

/** @param {() => boolean} isLatest */
async function drawJob(isLatest) {
  const [list, job, row] = [byId("overview"), byId("job"), askedRow()];
  const page = await jobPage(row, (await slice()).inOrder);
  if (!isLatest()) return;
  const isSame = list.hidden && row === drawn.row;
  if (!list.hidden) drawn.scroll = scrollY;
  drawn.row = row;
  [list.hidden, job.hidden] = [true, false];
  document.title = `${visible(shorten(asked("job"), 80))} · ${TITLE}`;
  fill(job, page).querySelector("h1")?.focus({ preventScroll: true });
  if (!isSame) scrollTo(0, 0);
}

async function navigate() {
  const mine = ++turn;
  chosen = new URLSearchParams(location.hash.slice(1));
  main.setAttribute("aria-busy", "true");
  const draw = chosen.has("job") ? drawJob : drawOverview;
  const problem = await draw(() => mine === turn).then(() => "", (error) => error.message);
  if (mine !== turn) return;
  say(problem);
  main.setAttribute("aria-busy", "false");
}

search.addEventListener("input", () => {
  turn++; // or a search for fewer letters, on ending, would say that the page is ready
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
