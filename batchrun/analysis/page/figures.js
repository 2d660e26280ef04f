// The arithmetic of a slice. It agrees with statistics.py, and the tests hold it to that.

/** An undecided row has no verdict, so it is in no rate.
 * @param {number[]} rows */
function figuresOf(rows) {
  const counts = OUTCOMES.map(() => 0);
  let [checked, passed, cost, priced, unpriced, tokens, timed] = [0, 0, 0, 0, 0, 0, 0];
  const times = new Float64Array(rows.length);
  for (const row of rows) {
    counts[index.outcome[row]]++;
    if (index.verdict[row] >= 0) {
      checked++;
      passed += index.verdict[row];
    }
    if (index.cost_usd[row] !== null) priced++;
    else if (index.tokens[row]) unpriced++;
    cost += index.cost_usd[row] ?? 0;
    tokens += index.tokens[row] ?? 0;
    const duration = index.duration_s[row];
    if (duration !== null) times[timed++] = duration;
  }
  const rate = checked ? passed / checked : null;
  const durations = times.subarray(0, timed).sort();
  return { counts, checked, passed, rate, cost: priced ? cost : null, unpriced, tokens, durations };
}

/** By nearest rank.
 * @param {Float64Array} sorted @param {number} rank */
function percentile(sorted, rank) {
  return sorted.length ? sorted[Math.max(0, Math.ceil((sorted.length * rank) / 100) - 1)] : null;
}

/** Each variant of each run. A job counts once, as the share of its samples that passed.
 * @param {number[]} rows */
function sidesOf(rows) {
  const byGroup = grouped(rows, (row) => index.group[row]);
  return index.groups.map((about, group) => {
    const own = byGroup.get(group) ?? [];
    const [passes, samples] = [new Float64Array(index.jobs), new Uint32Array(index.jobs)];
    for (const row of own) {
      if (index.verdict[row] < 0) continue;
      passes[index.job[row]] += index.verdict[row];
      samples[index.job[row]]++;
    }
    const shares = passes.map((n, job) => n / samples[job]); // NaN without a verdict
    const checked = samples.reduce((sum, n) => sum + Number(n > 0), 0);
    const passed = shares.reduce((sum, share) => sum + (share || 0), 0);
    const rate = checked ? passed / checked : null;
    return { ...about, group, shares, checked, rate, interval: interval(passed, checked), figures: figuresOf(own) };
  });
}

/** Wilson's, at 95%.
 * @param {number} passed @param {number} jobs */
function interval(passed, jobs) {
  const z = 1.959963984540054;
  const reach = z * Math.sqrt((passed * (jobs - passed)) / jobs + z ** 2 / 4);
  return [-reach, reach].map((side) => Math.abs(Number(((passed + z ** 2 / 2 + side) / (jobs + z ** 2)).toFixed(10))));
}

/** The exact two-sided sign test, over the jobs that both have.
 * @param {Side} side @param {Side} base */
function against(side, base) {
  let [paired, wins, losses] = [0, 0, 0];
  side.shares.forEach((share, job) => {
    paired += Number(share + base.shares[job] >= 0);
    wins += Number(share > base.shares[job]);
    losses += Number(share < base.shares[job]);
  });
  const n = wins + losses;
  let [log, sum] = [-n * Math.LN2, 0];
  for (let k = 0; k <= Math.min(wins, losses); k++) {
    sum += Math.exp(log);
    log += Math.log((n - k) / (k + 1));
  }
  return { paired, wins, losses, p: Math.min(1, 2 * sum) };
}
