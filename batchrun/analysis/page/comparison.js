// What changed? Variants and runs side by side, and the answers where their verdicts differ.

const MAX_ABREAST = 4;

/** The filter on the jobs that one group did better or worse on than another, if there is one. */
function askedChange() {
  const [kind, ...groups] = (asked("is.change") ?? "").split(" ");
  const [side, base] = groups.map(Number);
  return index.groups[side] && index.groups[base] ? { kind: kind === "worse" ? kind : "better", side, base } : null;
}

/** @param {number[]} rows */
function changed(rows) {
  const change = askedChange();
  if (!change) return rows;
  const sides = sidesOf(everyRow);
  const lead = (/** @type {number} */ job) => sides[change.side].shares[job] - sides[change.base].shares[job];
  return rows.filter((row) => [change.side, change.base].includes(index.group[row]) && (change.kind === "worse" ? -1 : 1) * lead(index.job[row]) > 0);
}

/** A filter picks jobs. Dropping some of a job's rows would break up the pairs that are tested.
 * @param {number[]} inView */
async function comparisonCards(inView) {
  const jobs = new Set(inView.map((row) => index.job[row]));
  const rows = everyRow.filter((row) => jobs.has(index.job[row]));
  const every = sidesOf(rows);
  const sides = every.filter((side) => side.figures.counts.some(Boolean));
  if (!sides.length) return null;
  const pick = (/** @type {string} */ key) => sides.find((side) => groupName(side.group) === asked(key));
  const given = pick("base");
  /** As in compare.py: the same variant in an earlier run, or else the first side. */
  const usualBase = (/** @type {Side} */ side) => sides.find((first) => first.variant === side.variant && first.run < side.run) ?? sides[0];
  const baseOf = (/** @type {Side} */ side) => given ?? usualBase(side);
  const isByVariant = sides.some((side) => usualBase(side) !== sides[0]);
  const isPair = sides.length > MAX_ABREAST || (isByVariant && !given);
  const first = given ?? sides[0];
  const rest = sides.filter((side) => side !== first);
  const alike = rest.filter((side) => side.variant === first.variant);
  const latest = alike.filter((side) => !stateOf(side)).at(-1) ?? alike.at(-1) ?? rest.at(-1);
  const change = askedChange();
  const other = (change && every[change.side]) ?? rest.find((side) => side === pick("with")) ?? (isPair ? latest : null);
  const base = change ? every[change.base] : other ? baseOf(other) : first;
  const usual = isByVariant ? [["", "each variant's first run"]] : [];
  const names = (/** @type {Side[]} */ some) => some.map((side) => [groupName(side.group)]);
  const others = [...(isPair ? [] : [["", "all the others"]]), ...names(rest)];
  return [
    card("sides", "Side by side", h("label", {}, "Against ", menu("Against", "base", [...usual, ...names(sides)], isByVariant && !given ? "" : groupName(first.group))),
      sidesTable(sides, baseOf, isByVariant && !given)),
    index.runs.length > 1 && !change && trends(sides),
    rest.length > 0 && (await differences(rows, [base, ...(other ? [other] : rest)],
      !change && h("label", {}, `${shorten(groupName(base.group), 80)} and `, menu("Compared with", "with", others, other ? groupName(other.group) : "")))),
  ];
}

/** How the side's run stands, unless it is finished.
 * @param {Side} side */
function stateOf(side) {
  const { state } = index.runs[side.run];
  return state !== "finished" && state;
}

/** @param {Side[]} sides @param {(side: Side) => Side} baseOf @param {boolean} namesBase */
function sidesTable(sides, baseOf, namesBase) {
  const lines = sides.map((side) => {
    const base = baseOf(side);
    const { paired, wins, losses, p } = against(side, base);
    const { counts, cost, durations } = side.figures;
    const isTested = side !== base && paired > 0;
    const chance = p < 0.001 ? "p < 0.001" : `p = ${fixed(p, 3)}`;
    const finding = p < 0.05 ? badge(wins > losses ? PASSED : FAILED, wins > losses ? "better" : "worse") : "no clear difference";
    const notes = [
      stateOf(side) && `the run is ${stateOf(side)}`,
      counts[UNDECIDED] > 0 && `${count(counts[UNDECIDED])} undecided`,
      counts[PENDING] > 0 && `${count(counts[PENDING])} pending`,
      side !== base && paired < side.checked && `${count(paired)} paired`,
    ].filter(Boolean);
    const jobs = (/** @type {string} */ kind, /** @type {number} */ n) =>
      !isTested ? "-" : n && link({ "is.change": `${kind} ${side.group} ${base.group}` }, count(n), `${kind} ${side.group}`);
    return [
      [groupName(side.group), h("small", {}, notes.join(", "))],
      isTested && [finding, h("small", {}, chance), namesBase && h("small", {}, `against ${base.variant === side.variant ? index.runs[base.run].name : groupName(base.group)}`)],
      percent(side.rate), jobs("better", wins), jobs("worse", losses),
      [whisker(side), side.rate !== null && h("small", {}, side.interval.map(percent).join(" to "))],
      count(side.checked), count(counts[FAILED]), dollars(cost), seconds(percentile(durations, 50)),
    ];
  });
  return [
    table(["Name", "Finding", "#Passed", "#Wins", "#Losses", "95% interval", "#Scored jobs", "#Failed", "#Cost", "#Median"], lines),
    h("p.soft", {}, "A job counts once, as the share of its samples that passed. p is the chance of so uneven a split if neither were better."),
  ];
}

/** @param {Side[]} sides */
function trends(sides) {
  return h("div.grid", { id: "trends" },
    sides.some((side) => side.checked) && card("trend-rate", "Pass rate, run by run", null, trend(sides, (side) => side.rate, percent, 1)),
    card("trend-failed", "Failed", null, trend(sides, (side) => side.figures.counts[FAILED], count, 1)),
    sides.some((side) => side.figures.cost) && card("trend-cost", "Cost", null, trend(sides, (side) => side.figures.cost, dollars, 0)));
}

/** Losses come first.
 * @param {number[]} rows
 * @param {Side[]} sides the base, and the others
 * @param {Child} controls */
async function differences(rows, sides, controls) {
  const [base, ...others] = sides;
  const isLost = (/** @type {number} */ job) => others.some((side) => side.shares[job] < base.shares[job]);
  const isWon = (/** @type {number} */ job) => others.some((side) => side.shares[job] > base.shares[job]);
  const jobs = [...base.shares.keys()];
  const kind = askedChange()?.kind;
  const differing = [...jobs.filter((job) => kind !== "better" && isLost(job)), ...jobs.filter((job) => kind !== "worse" && isWon(job) && !isLost(job))];
  const { shown, pager } = paged(differing, "page.differences", kind ? 20 : 3);
  const items = shown.map(async (job) => {
    const own = rows.filter((row) => index.job[row] === job);
    // Of several samples, the one that shows the difference.
    const mean = sides.reduce((sum, side) => sum + (side.shares[job] || 0), 0) / sides.length;
    const picked = sides.flatMap((side) => {
      const samples = own.filter((row) => index.group[row] === side.group);
      return samples.find((row) => index.verdict[row] === Number(side.shares[job] > mean)) ?? samples.slice(0, 1);
    });
    const prompt = (await storyOf(picked[0])).passages.filter(([, title]) => title === "user").at(-1)?.[2];
    const name = (await fieldsOf(picked[0])).source_id;
    return h("div.difference", {}, h("h3", {}, shorten(name, 80), " ", h("span.soft", {}, shorten(prompt, 240))), await abreast(picked, -1));
  });
  const title = `${kind ? `What got ${kind}` : "Where the verdicts differ"}: ${several(differing.length, "job")}`;
  return card("differences", title, controls, await Promise.all(items), pager);
}

/** Answers next to each other.
 * @param {number[]} rows @param {number} current */
async function abreast(rows, current) {
  const answers = rows.map(async (row) => {
    const fields = await fieldsOf(row);
    const samples = everyRow.filter((other) => index.job[other] === index.job[row] && index.group[other] === index.group[row]);
    const name = [index.groups.length > 1 && groupName(index.group[row]), samples.length > 1 && `sample ${fields.sample} of ${samples.length}`];
    return h(`div.answer.${tone(index.outcome[row])}`, { "aria-current": row === current && "true" },
      h("p", {}, jobLink(row, name.filter(Boolean).join(", "), `answer ${row}`), " ", rowBadge(row)), block(fields.error ?? fields.output));
  });
  return h("div.abreast", {}, await Promise.all(answers));
}
