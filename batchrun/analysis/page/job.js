// One job: why it got its verdict, what it changed, and all that was said.

const LONG_TEXT = 20_000;

/** Long text waits for a click, since laying it out takes seconds. What was searched for does not.
 * @param {Value} value @param {(text: string) => Child} draw */
function block(value, draw = marked) {
  const text = String(value ?? "");
  const found = text.length > LONG_TEXT && asked("q") ? text.toLowerCase().indexOf(searched()[0]) : 0;
  const from = found > LONG_TEXT - 1000 ? found - 1000 : 0;
  const node = h("div.block", {}, from > 0 && "…", draw(text.slice(from, from + LONG_TEXT)));
  if (text.length > LONG_TEXT) node.append(button(`Show all ${count(text.length)} characters`, "all", () => fill(node, draw(text))));
  return node;
}

/** @param {string} patch */
function diffLines(patch) {
  let isInHunk = false;
  return patch.replace(/\n$/, "").split("\n").map((line) => {
    // Inside a hunk, "--- x" is a removed line and not the name of a file.
    isInHunk = line.startsWith("@@") || (isInHunk && !line.startsWith("diff "));
    const outside = line.startsWith("diff ") ? "span.file" : "span.soft";
    const inside = { "+": "ins", "-": "del", "@": "span.hunk" }[line[0]] ?? "span";
    return h(isInHunk ? inside : outside, {}, marked(line.replace(/\r$/, "")), "\n");
  });
}

/** A call's arguments, one to a line, so that code has its own line breaks.
 * @param {string} text */
function unfolded(text) {
  try {
    const given = Object.entries(text.startsWith("{") ? JSON.parse(text) : {});
    const isPlain = given.length > 0 && given.every(([, value]) => typeof value === "string");
    return isPlain ? given.map(([name, value]) => `${name}:${value.includes("\n") ? "\n" : " "}${value}`).join("\n") : text;
  } catch {
    return text;
  }
}

/** @param {Kept} file */
async function fileView({ name, text, note, type, part }) {
  const source = part && `data:${type};base64,${await readPart(part)}`;
  const isPatch = /\.(patch|diff)$/.test(name);
  return h(isPatch ? "div.kept.patch" : "div.kept", {}, h("h3", {}, name), note && h("p.notice", {}, note),
    text === "" ? h("p.soft", {}, isPatch ? "Nothing was changed." : "It is empty.") : text && block(text, isPatch ? diffLines : undefined),
    source && (type === "application/pdf" ? h("a", { href: source, download: "document.pdf" }, "Save this PDF") : h("img", { src: source, alt: name })));
}

/** @param {string} name @param {Child} value */
function fact(name, value) {
  return h("div", {}, h("dt", {}, name), h("dd", {}, value));
}

/** @param {number} row @param {Fields} fields */
function verdictCard(row, fields) {
  const rules = index.patterns[index.rules[row]].map(([name, passed, , rating]) => {
    const of = (/** @type {string} */ side) => fields[`scores.${name}.${side}`];
    const outcome = rating !== null ? OK : passed === null ? UNDECIDED : passed ? PASSED : MISSED;
    const note = { check: "Output", expect_rubric: "The judge's reasons" }[name] ?? "Note";
    const shown = (/** @type {string} */ side, /** @type {string} */ label) => of(side) != null && fact(label, block(of(side)));
    const score = Number(of("score"));
    if (rating !== null) {
      return h("div.rule.ok", {}, h("h3", {}, name, " ", badge(OK, `${of("got")} of 5`)), h("dl.abreast", {}, shown("expected", "Criterion"), shown("note", "The judge's reasons")));
    }
    return h(`div.rule.${tone(outcome)}`, {},
      h("h3", {}, name, " ", badge(outcome), score > 0 && score < 1 && ` score ${fixed(score, 3)}`),
      h("dl.abreast", {}, shown("expected", name === "check" ? "Command" : "Expected"), shown("got", "Got")),
      h("dl", {}, shown("note", note)));
  });
  const said = (/** @type {string} */ title, /** @type {Value} */ text, colour = "plain") =>
    text != null && text !== "" && h(`div.rule.${colour}`, {}, h("h3", {}, title), block(text));
  return card("verdict", "Verdict", null,
    said(String(fields.reason ?? "Error"), fields.error ?? (fields.reason && "The run stopped before this job ended."), tone(index.outcome[row])),
    Object.keys(fields).filter((name) => name.startsWith("expected.")).map((name) => said(`Expected by ${name.slice(9)}`, fields[name])),
    fields.reviewed && said("Reviewed", [{ true: "Marked right.", false: "Marked wrong." }[String(fields["review.mark.passed"])],
      Object.keys(fields).filter((name) => name.startsWith("data") && fields[name] !== fields[`review.${name}`]).map((name) => `${name} was ${fields[`review.${name}`] ?? NONE}, and is now ${fields[name]}.`),
      fields["review.mark.note"]].flat().filter(Boolean).join(" ") || "Found right.", "ok"),
    rules, !rules.length && index.outcome[row] === OK && h("p.soft", {}, "It ended with an answer, which no rule has checked."),
    said("Warnings", fields.warnings, "did-not-pass"),
    fields.reused_from != null && h("p.soft", {}, `The answer was reused from run ${fields.reused_from}, at no cost.`),
    said([FAILED, AT_A_LIMIT].includes(index.outcome[row]) ? "Text so far" : "Answer", fields.output));
}

/** The rows of other stages that it came from, or led to.
 * @param {number} row @param {"parents" | "children"} kind */
function lineageCard(row, kind) {
  const [own, other] = kind === "parents" ? [1, 0] : [0, 1];
  const { shown, pager } = paged(index.links.filter((pair) => pair[own] === row).map((pair) => pair[other]), `page.${kind}`, 20);
  const lines = shown.map((kin) => [jobLink(kin, index.id[kin]), rowBadge(kin)]);
  return lines.length > 0 && card(kind, kind === "parents" ? "Came from" : "Led to", null, table(["Job", "Outcome"], lines), pager);
}

/** @param {number} row
 * @param {number[]} rows the slice, in order */
async function jobPage(row, rows) {
  const at = rows.indexOf(row);
  const page = at < 0 ? {} : { "page.jobs": Math.floor(at / JOBS_A_PAGE) ? Math.floor(at / JOBS_A_PAGE) + 1 : null };
  const back = link({ job: null, run: null, review: null, "page.answers": null, ...page }, "← All jobs", "Escape");
  if (row < 0) return [h("nav.pager", {}, back), h("h1", { tabindex: -1 }, `No job here has the id ${asked("job")}`)];
  const [fields, story] = await Promise.all([fieldsOf(row), storyOf(row)]);
  const { passages, files } = story;
  const isReviewed = canReview && asked("review") !== null && index.outcome[row] !== PENDING;
  const step = (/** @type {number} */ by, /** @type {string} */ text, /** @type {string} */ key) =>
    at >= 0 && rows[at + by] !== undefined ? inPlace(jobLink(rows[at + by], text, key)) : h("span.soft", {}, text);
  const kin = paged(everyRow.filter((other) => index.job[other] === index.job[row]), "page.answers", 12);
  const facts = [index.runs.length > 1 && index.runs[runOf(row)].name, fields.model, seconds(index.duration_s[row]),
    several(Number(fields.steps), "step"), `${count(index.tokens[row])} tokens`, index.cost_usd[row] === null && index.tokens[row] ? "no price is known" : dollars(index.cost_usd[row])];
  const absence = fields.trace ? "Its trace is no longer in the run folder." : "This job never started.";
  return [
    h("nav.pager", { "aria-label": "Jobs" }, back, canReview && inPlace(link({ review: isReviewed ? null : 1 }, isReviewed ? "End the review (m)" : "Review (m)", "m")), step(-1, "Previous (k)", "k"), at >= 0 && h("span", {}, `${count(at + 1)} of ${count(rows.length)}`), step(1, "Next (j)", "j")),
    h(`header.${tone(index.outcome[row])}`, {},
      h("h1", { tabindex: -1 }, index.id[row], " ", rowBadge(row), flaky.has(index.job[row]) && [" ", h("span.badge.flaky", {}, "flaky")]),
      h("p.soft", {}, facts.filter((text) => text && !String(text).startsWith("-")).join(" · "))),
    isReviewed && (await reviewCard(row, fields, story)),
    verdictCard(row, fields), lineageCard(row, "parents"), lineageCard(row, "children"),
    files.length > 0 && card("files", "Files", null, await Promise.all(files.map(fileView))),
    (kin.shown.length > 1 || kin.pager) && card("kin", "Every answer to this job", null, await abreast(kin.shown, row), kin.pager),
    card("conversation", "Conversation", null, !passages.length && h("p.soft", {}, absence),
      passages.map(([style, title, text]) => h("div.passage", { "data-style": style }, h("h3", {}, title), text && block(style === "call" ? unfolded(text) : text)))),
    card("fields", "Columns", null, h("dl.fields", {}, Object.entries(fields)
      .filter(([name]) => !/^(scores\.|expected\.|review|(output|error|warnings)$)/.test(name)).map(([name, value]) => fact(name, block(value))))),
  ];
}
