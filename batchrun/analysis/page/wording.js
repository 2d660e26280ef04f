// Figures as people read them, as in wording.py. A dash stands for one that is not known.

const OUTCOMES = ["failed", "undecided", "did not pass", "pending", "passed at a limit", "passed", "ok"];
const [FAILED, UNDECIDED, MISSED, PENDING, AT_A_LIMIT, PASSED, OK] = OUTCOMES.keys();
const BEST_FIRST = [PASSED, AT_A_LIMIT, OK, MISSED, UNDECIDED, FAILED, PENDING];
const NONE = "(none)";

/** @param {number | null} value */
function count(value) {
  return value === null ? "-" : String(value).replace(/\B(?=(\d{3})+$)/g, ",");
}

/** @param {number} n @param {string} noun */
function several(n, noun) {
  return `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
}

/** A half rounds up, whichever side of it the float fell.
 * @param {number} value @param {number} places */
function fixed(value, places) {
  return (Math.floor(value * 10 ** places + 0.500001) / 10 ** places).toFixed(places).replace(/\B(?=(\d{3})+\.)/g, ",");
}

/** One failure in ten thousand must not read as perfect.
 * @param {number | null} share */
function percent(share) {
  if (share === null) return "-";
  return share > 0 && share < 1 ? `${fixed(Math.min(Math.max(100 * share, 0.1), 99.9), 1)}%` : `${100 * share}%`;
}

/** @param {number | null} amount */
function dollars(amount) {
  if (amount === null) return "-";
  return `$${fixed(amount, amount >= 1 || amount === 0 ? 2 : amount >= 0.001 ? 4 : 6)}`;
}

/** @param {number | null} value */
function seconds(value) {
  if (value === null) return "-";
  if (value < 120) return value < 1 ? `${fixed(value * 1000, 0)} ms` : `${fixed(value, 1)} s`;
  const minutes = Math.floor(Math.round(value) / 60);
  return minutes < 60 ? `${minutes} min ${Math.round(value) % 60} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** @param {Value} value @param {number} limit */
function shorten(value, limit) {
  const text = String(value ?? "");
  return text.length > limit ? `${text.slice(0, limit - 1)}…` : text;
}

/** The class that gives an outcome its colour.
 * @param {number} outcome */
function tone(outcome) {
  return OUTCOMES[outcome].replaceAll(" ", "-");
}

/** @param {number} outcome @param {Child} text */
function badge(outcome, text = OUTCOMES[outcome]) {
  return h(`span.badge.${tone(outcome)}`, {}, text);
}

/** @param {number} row */
function rowBadge(row) {
  const outcome = index.outcome[row];
  return outcome === FAILED ? badge(outcome, index.causes[index.cause[row]].reason) : badge(outcome);
}

/** @param {number} group */
function groupName(group) {
  const { run, variant } = index.groups[group];
  return [(index.runs.length > 1 || variant === null) && index.runs[run].name, variant].filter(Boolean).join(" ");
}
