// Draws what the address asks for, whenever it changes.

const TITLE = document.title;
const search = /** @type {HTMLInputElement} */ (byId("search"));
const main = /** @type {HTMLElement} */ (document.querySelector("main"));
/** The overview is kept while a job is read, so that going back finds it as it was left. */
const drawn = { address: "", scroll: 0, row: -1 };
let turn = 0;
let typing = 0;
let arrivedAt = "";
const marksLoaded = loadMarks();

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
    const { rows, tested, inOrder } = await slice();
    const [figures, jobs] = await Promise.all([overview(rows, tested), jobTable(inOrder)]);
    if (!isLatest()) return;
    const focused = /** @type {HTMLElement} */ (document.activeElement);
    const section = focused.closest("#overview section");
    const top = section?.getBoundingClientRect().top ?? 0;
    fill(byId("slice"), sliceBar(rows));
    fill(byId("figures"), figures);
    fill(byId("table-controls"), sortMenu());
    fill(byId("count"), rows.length ? several(rows.length, "row") : "No job to list.");
    fill(byId("list"), jobs);
    fill(byId("ways-out"), waysOut(inOrder));
    fill(byId("command"));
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
    const left = keyed(`row ${drawn.row}`, list);
    left?.focus({ preventScroll: true });
    left?.scrollIntoView({ block: "nearest" });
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
  if (!isSame && !asked("review")) job.querySelector("mark")?.scrollIntoView({ block: "center" });
}

async function navigate() {
  const mine = ++turn;
  chosen = new URLSearchParams((arrivedAt = location.hash.slice(1)));
  main.setAttribute("aria-busy", "true");
  const draw = chosen.has("job") ? drawJob : drawOverview;
  const problem = await marksLoaded.then(() => draw(() => mine === turn)).then(() => "", (error) => error.message);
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

/** Keys wait for the page, so that a quick reviewer never marks a job twice and passes over the next. */
let pressing = Promise.resolve();

/** @param {string} key */
async function press(key) {
  while (main.getAttribute("aria-busy") === "true" || location.hash.slice(1) !== arrivedAt) await new Promise((done) => setTimeout(done, 5));
  const target = key === "/" && byId("job").hidden ? search : keyed(key, byId(byId("job").hidden ? "ways-out" : "job"));
  if (!(target instanceof HTMLInputElement)) return target?.click();
  target.focus();
  target.select();
}

addEventListener("keydown", (event) => {
  const target = /** @type {HTMLElement} */ (event.target);
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (target.matches("#job input") && ["Enter", "Escape"].includes(event.key)) byId("job").querySelector("h1")?.focus({ preventScroll: true });
  else if (!target.matches("input, select, textarea") && /^([/a-z]|Escape)$/.test(event.key)) {
    event.preventDefault();
    pressing = pressing.then(() => press(event.key));
  }
});

addEventListener("beforeunload", (event) => !hasStorage && marks.size > 0 && event.preventDefault());

function arrive() {
  clearTimeout(typing);
  search.value = new URLSearchParams(location.hash.slice(1)).get("q") ?? "";
  navigate();
}

history.scrollRestoration = "manual";
addEventListener("hashchange", arrive);
arrive();
