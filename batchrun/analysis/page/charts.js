// Charts. Each says in words what it shows, for those who cannot see it.

const BINS = 30;

/** @param {number[]} counts of each outcome */
function outcomeBar(counts) {
  const present = BEST_FIRST.filter((outcome) => counts[outcome]);
  const label = present.map((outcome) => `${count(counts[outcome])} ${OUTCOMES[outcome]}`).join(", ");
  const pieces = present.map((outcome) => h(`i.${tone(outcome)}`, { style: `flex: ${counts[outcome]}` }));
  return h("div.stack", { role: "img", "aria-label": label || "no jobs", title: label }, pieces);
}

/** @param {string} label @param {string} top @param {string[]} ticks @param {Child[]} marks */
function plot(label, top, ticks, ...marks) {
  return h("div", { role: "img", "aria-label": label },
    h("div.ticks", {}, top), h("div.plot", {}, marks), h("div.ticks", {}, ticks.map((tick) => h("span", {}, tick))));
}

/** Rows by a time, stacked by outcome.
 * @param {number[]} rows
 * @param {(number | null)[]} times
 * @param {boolean} isLogarithmic since a few slow jobs would flatten a linear axis */
function histogram(rows, times, isLogarithmic) {
  const scale = (/** @type {number} */ time) => (isLogarithmic ? Math.log(Math.max(time, 0.001)) : Math.max(time, 0));
  let [low, high] = [isLogarithmic ? Infinity : 0, -Infinity];
  for (const row of rows) {
    const time = times[row];
    if (time === null) continue;
    low = Math.min(low, scale(time));
    high = Math.max(high, scale(time));
  }
  if (high === -Infinity) return h("p.soft", {}, "No job was timed.");
  const width = Math.max(high - low, isLogarithmic ? 1 : 0.03) / BINS;
  const bins = Array.from({ length: BINS }, () => OUTCOMES.map(() => 0));
  for (const row of rows) {
    const time = times[row];
    if (time !== null) bins[Math.min(BINS - 1, Math.floor((scale(time) - low) / width))][index.outcome[row]]++;
  }
  const edge = (/** @type {number} */ bin) => seconds(isLogarithmic ? Math.exp(low + bin * width) : bin * width);
  const totals = bins.map((counts) => counts.reduce((a, b) => a + b));
  const top = Math.max(...totals);
  const tell = (/** @type {number} */ bin) => `${count(totals[bin])} from ${edge(bin)} to ${edge(bin + 1)}`;
  const bars = bins.map((counts, bin) => h("div.bar", { title: tell(bin), style: `height: ${(100 * totals[bin]) / top}%` },
    counts.map((n, outcome) => n > 0 && h(`i.${tone(outcome)}`, { style: `flex: ${n}` }))));
  return plot(`The most jobs: ${tell(totals.indexOf(top))}`, several(top, "job"), [0, BINS / 2, BINS].map(edge), bars);
}

/** A rate within its interval, on a scale from 0 to 100%.
 * @param {Side} side */
function whisker({ rate, interval: [low, high] }) {
  return rate !== null && h("div.whisker", { "aria-hidden": "true" },
    h("i", { style: `left: ${100 * low}%; width: ${100 * (high - low)}%` }), h("b", { style: `left: ${100 * rate}%` }));
}

/** A line for each variant, across the runs. A run that is not finished stands apart from it, as a ring.
 * @param {Side[]} sides
 * @param {(side: Side) => number | null} valueOf
 * @param {(value: number) => string} format
 * @param {number} least the lowest top of the scale */
function trend(sides, valueOf, format, least) {
  const known = sides.filter((side) => valueOf(side) !== null);
  const value = (/** @type {Side} */ side) => valueOf(side) ?? 0;
  const top = Math.max(least, ...known.map(value));
  const x = (/** @type {Side} */ side) => `${2 + (96 * side.run) / (index.runs.length - 1)}%`;
  const y = (/** @type {Side} */ side) => `${100 - (100 * value(side)) / (top || 1)}%`;
  const tell = (/** @type {Side} */ side) => `${groupName(side.group)}: ${format(value(side))}${stateOf(side) ? ` (${stateOf(side)})` : ""}`;
  const variants = [...new Set(sides.map((side) => side.variant))];
  const marks = variants.map((variant, number) => {
    const own = known.filter((side) => side.variant === variant);
    const line = own.filter((side) => !stateOf(side));
    return [
      line.slice(1).map((side, at) => h(`line.series-${number % 6}`, { x1: x(line[at]), y1: y(line[at]), x2: x(side), y2: y(side) })),
      own.map((side) => h(`circle.series-${number % 6}${stateOf(side) ? ".partial" : ""}`, { cx: x(side), cy: y(side), r: 4 }, h("title", {}, tell(side)))),
    ];
  });
  const ticks = [index.runs[0], index.runs[index.runs.length - 1]].map((run) => shorten(run.name, 24));
  const key = variants.map((variant, number) => h(`span.dot.series-${number % 6}`, {}, variant ?? NONE));
  return [plot(known.map(tell).join("; "), format(top), ticks, h("svg", {}, marks)), variants.length > 1 && h("p.legend", {}, key),
    known.some(stateOf) && h("small", {}, "A ring is a run that is not finished: its figures are partial.")];
}
