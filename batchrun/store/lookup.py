"""The one lookup: which of a ledger's answers belongs to which of the jobs that are wanted now.

A resume looks in the run's own ledger, and --reuse then in others. One answer goes to one job:
to that of its id, or else to the line that is in the same place among those that ask the same,
or else to any that is left. The work is done in SQLite, so memory does not grow with the jobs.
"""

from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum

from batchrun.core import jsontext
from batchrun.core.job import Job
from batchrun.store.folder import ARCHIVE, Place, name_for, trace_path
from batchrun.store.ledger import (
    CURRENT,
    CUT_OFF,
    IS_SUBMITTED,
    RECORD,
    REPLACED,
    SUPERSEDED,
    UNSELECTED,
    WHOLE,
    Ledger,
    about,
    decode_answer,
    record_of,
)
from batchrun.store.manifest import new_run_id
from batchrun.store.publish import begin_moves
from batchrun.store.records import Record, Score


class Action(IntEnum):
    """What becomes of the record that a job was paired with in its own run."""

    SUPERSEDE = 0  # the job gets a new one, and this may come back
    REPLACE = 1  # the same, for good
    KEEP = 2
    KEEP_AS_IS = 3  # with the request and the rules that it had
    RESCORE = 4  # kept, without its score
    KEEP_UNCHECKED = 5  # it met a limit, and none of the job's rules applies to that
    REOPEN = 6  # it had ended, and its turn goes on


_KEYS = "position, id, source, has_id, sample, variant, request, score_key"
_TABLES = f"""
CREATE TEMP TABLE listed (position INTEGER PRIMARY KEY, id TEXT, source TEXT, has_id INT,
    sample INT, variant TEXT, request TEXT, score_key TEXT, model TEXT, about BLOB);
CREATE TEMP TABLE repeats (position INTEGER PRIMARY KEY, occurrence INT);
CREATE TEMP VIEW wanted AS SELECT {_KEYS}, model, about, coalesce(occurrence, 1) AS occurrence
    FROM listed LEFT JOIN repeats USING (position);
CREATE TEMP TABLE own (position INTEGER PRIMARY KEY, answer INT UNIQUE);
CREATE TEMP TABLE found (position INTEGER PRIMARY KEY, answer INT UNIQUE);
CREATE TEMP TABLE seeking (position INTEGER PRIMARY KEY, request TEXT);
CREATE TEMP TABLE seen (uid INTEGER PRIMARY KEY)
"""
_COUNT_REPEATS = """
INSERT INTO repeats SELECT * FROM (
    SELECT position, row_number() OVER (PARTITION BY request, sample, variant ORDER BY position) n
    FROM listed WHERE request IN (SELECT request FROM listed GROUP BY 1 HAVING count(*) > 1)
) WHERE n > 1
"""
_OFFER = """
DROP TABLE IF EXISTS offered;
CREATE TEMP TABLE offered AS SELECT answer, position, source, sample, variant, request, score_key,
    occurrence, state, {may_move} AS may_move
FROM {schema}.jobs LEFT JOIN {schema}.answers USING (answer) WHERE {where};
CREATE INDEX temp.by_source ON offered (source, variant, sample)
"""
# Of several answers to one job, one that has its verdicts under these rules comes first.
_BEST_FIRST = "ORDER BY job.position, it.score_key IS NOT job.score_key, state, answer DESC"
_SAME = "(it.request, it.sample, it.variant) = (job.request, job.sample, job.variant)"
_BY_ID = f"""
INSERT OR IGNORE INTO {{pairs}} SELECT job.position, answer FROM {{jobs}} AS job
CROSS JOIN offered AS it INDEXED BY by_source ON has_id AND it.source = job.source AND {_SAME}
{_BEST_FIRST}
"""
_BY_OCCURRENCE = f"""
DELETE FROM offered WHERE answer IN (SELECT answer FROM {{pairs}});
CREATE INDEX temp.by_occurrence ON offered (request, sample, variant, occurrence);
INSERT OR IGNORE INTO {{pairs}} SELECT job.position, answer FROM {{jobs}} AS job
CROSS JOIN offered AS it INDEXED BY by_occurrence
ON {_SAME} AND it.occurrence = job.occurrence AND (may_move OR NOT has_id) {_BEST_FIRST}
"""
_IN_TURN = """
CREATE TEMP TABLE spare AS SELECT answer, request, sample,
    row_number() OVER (PARTITION BY request, sample ORDER BY state, position) AS turn
FROM offered WHERE may_move AND answer NOT IN (SELECT answer FROM {pairs});
CREATE INDEX temp.by_turn ON spare (request, sample, turn);
INSERT INTO {pairs} SELECT position, answer FROM (
    SELECT *, row_number() OVER (PARTITION BY request, sample ORDER BY position) AS turn
    FROM {jobs} WHERE request IN (SELECT request FROM spare)
) CROSS JOIN spare USING (request, sample, turn);
DROP TABLE spare
"""
_EDITED = f"""
CREATE TEMP TABLE spare AS SELECT answer, id FROM jobs
WHERE state = {CURRENT} AND answer NOT IN (SELECT answer FROM own);
CREATE INDEX temp.by_id ON spare (id);
INSERT OR IGNORE INTO own SELECT position, answer FROM listed CROSS JOIN spare USING (id)
WHERE position NOT IN (SELECT position FROM own);
DROP TABLE spare
"""
_PAIRS = f"""
SELECT {RECORD}, pairs.position, state, pairs.{IS_SUBMITTED} FROM {{pairs}} AS pairs
CROSS JOIN listed USING (position) CROSS JOIN {{schema}}.jobs USING (answer)
LEFT JOIN {{schema}}.answers USING (answer)
LEFT JOIN {{schema}}.scores ON (scores.answer, key) = (pairs.answer, {{whose}}.score_key)
ORDER BY pairs.position
"""
_COLUMNS = """position, id, source, sample, variant, model, request, score_key, about, trace,
    occurrence, own_key, state"""
_AS_IS = f"CASE WHEN act = {Action.KEEP_AS_IS} THEN old.{{0}} ELSE new.{{0}} END"
_IS_AT_TOP = f"coalesce(trace, '') NOT LIKE '{ARCHIVE}/%'"
_COMMIT = f"""
CREATE TEMP TABLE acts (position INTEGER PRIMARY KEY, answer INT UNIQUE, act INT);
INSERT INTO acts SELECT position, answer, act_on(position) FROM own;
CREATE TEMP VIEW kept AS SELECT * FROM acts WHERE act >= {Action.KEEP};

UPDATE requests SET answer = :first + (SELECT position FROM acts WHERE answer = requests.answer)
WHERE answer IN (SELECT answer FROM acts WHERE act = {Action.REPLACE});
DELETE FROM scores WHERE (answer, key) IN (SELECT answer, score_key FROM acts
    CROSS JOIN listed USING (position) WHERE act = {Action.RESCORE});
REPLACE INTO scores SELECT answer, score_key, unchecked(position) FROM acts
    CROSS JOIN listed USING (position) WHERE act = {Action.KEEP_UNCHECKED};
DELETE FROM scores WHERE answer IN (SELECT answer FROM acts WHERE act = {Action.REOPEN});
UPDATE answers SET uid = random(), outcome = {CUT_OFF}, body = reopened(body)
WHERE answer IN (SELECT answer FROM acts WHERE act = {Action.REOPEN});

-- The files of a job that is renamed go by way of the archive too, since its name may be in use.
INSERT INTO moves SELECT jobs.answer,
    CASE WHEN {_IS_AT_TOP} THEN coalesce(trace, trace_of(jobs.id)) END,
    CASE WHEN {_IS_AT_TOP} THEN archived(coalesce(trace, trace_of(jobs.id))) ELSE trace END,
    CASE WHEN act >= {Action.KEEP} THEN trace_of(listed.id) END
FROM jobs LEFT JOIN acts USING (answer) LEFT JOIN listed ON listed.position = acts.position
WHERE trace IS NOT '' AND CASE WHEN act >= {Action.KEEP}
    THEN trace NOT NULL OR jobs.id != listed.id ELSE {_IS_AT_TOP} END
AND jobs.answer IN (SELECT answer FROM answers);

CREATE TEMP TABLE leaving AS SELECT answer FROM jobs
WHERE state <= {CURRENT} AND answer NOT IN (SELECT answer FROM kept);

INSERT INTO jobs SELECT
    CASE WHEN act >= {Action.KEEP} THEN acts.answer ELSE :first + new.position END,
    new.position, new.id, new.source, new.sample, new.variant,
    {", ".join(map(_AS_IS.format, ("model", "request", "score_key")))}, new.about, NULL,
    {_AS_IS.format("occurrence")}, new.score_key,
    CASE WHEN act NOT NULL OR is_selected(new.position) THEN {CURRENT} ELSE {UNSELECTED} END
FROM wanted AS new LEFT JOIN acts USING (position) LEFT JOIN jobs AS old USING (answer) WHERE true
ON CONFLICT (answer) DO UPDATE SET ({_COLUMNS}) = ({{excluded}})
WHERE ({_COLUMNS}) IS NOT ({{excluded}});

DELETE FROM jobs WHERE answer IN leaving
AND answer NOT IN (SELECT answer FROM answers) AND answer NOT IN (SELECT answer FROM requests);
UPDATE jobs SET state = {SUPERSEDED}, trace = '' WHERE answer IN leaving;
UPDATE jobs SET trace = (SELECT via FROM moves WHERE answer = jobs.answer)
WHERE answer IN (SELECT answer FROM moves WHERE target IS NULL);
UPDATE jobs SET state = {REPLACED}
WHERE answer IN (SELECT answer FROM acts WHERE act = {Action.REPLACE});
CREATE INDEX IF NOT EXISTS by_request ON jobs (request)
""".replace("{excluded}", ", ".join(f"excluded.{name.strip()}" for name in _COLUMNS.split(",")))


class Lookup:
    def __init__(self, ledger: Ledger, jobs: Iterable[Job]) -> None:
        self.ledger = ledger
        # A job that gets a new answer has this number for it, plus its position.
        self.first: int = ledger.value("SELECT coalesce(max(answer), 0) + 1 FROM jobs")
        with ledger.change():
            ledger.run_script(_TABLES)
            ledger.run_each(f"INSERT INTO listed VALUES ({', '.join('?' * 10)})", map(_row, jobs))
            ledger.run(_COUNT_REPEATS)

    def pair_own(self) -> None:
        """What is paid for comes first, then what was begun, and last what was since edited."""
        is_paid = f"(coalesce(outcome, 0) > {CUT_OFF} OR {IS_SUBMITTED})"
        may_move = f"outcome IN ({WHOLE}, {CUT_OFF}) OR {IS_SUBMITTED}"
        with self.ledger.change():
            for where in (is_paid, f"NOT {is_paid}"):
                where += f" AND state IN ({CURRENT}, {SUPERSEDED})"
                if self._is_any_left():
                    self._offer("main", where, may_move)
                    self._pair("own", "wanted", in_turn=True)
            if self._is_any_left():
                self.ledger.run_script(_EDITED)

    def own_pairs(self, by_last_rules: bool) -> Iterator[tuple[int, Record, bool, bool]]:
        """A job's position, its record, whether that is superseded, and whether a batch has it.

        The record's score is that of the job's rules, or else of those that it last had.
        """
        whose = "jobs" if by_last_rules else "listed"
        for values in self.ledger.rows(_PAIRS.format(pairs="own", schema="main", whose=whose)):
            yield values[-3], record_of(values), values[-2] != CURRENT, values[-1]

    def has_edited_rules(self) -> bool:
        """Rules that are filled from a row's data change with it, which is no edit of theirs."""
        return bool(
            self.ledger.value("""
                SELECT 1 FROM own CROSS JOIN listed USING (position) CROSS JOIN jobs USING (answer)
                WHERE (jobs.request, jobs.about) = (listed.request, listed.about)
                AND own_key IS NOT listed.score_key
            """)
        )

    def count_gone(self) -> int:
        """How many finished jobs are no longer in the file."""
        count: int = self.ledger.value(f"""
            SELECT count(*) FROM jobs WHERE state = {CURRENT}
            AND answer NOT IN (SELECT answer FROM own) AND id NOT IN (SELECT id FROM listed)
            AND answer IN (SELECT answer FROM answers WHERE outcome > {CUT_OFF})
        """)
        return count

    def seek(self, positions: Iterable[int]) -> None:
        """Name the jobs that other runs' answers may go to."""
        with self.ledger.change():
            query = "INSERT INTO seeking SELECT position, request FROM listed WHERE position = ?"
            self.ledger.run_each(query, zip(positions))
            self.ledger.run("INSERT OR IGNORE INTO seen SELECT uid FROM answers")

    def sought(self) -> Iterator[int]:
        return (position for (position,) in self.ledger.rows("SELECT position FROM seeking"))

    def other_pairs(self, is_whole: bool, in_turn: bool) -> Iterator[tuple[int, Record]]:
        """Of the attached ledger. An answer that several runs hold is offered once."""
        asks = "request IN (SELECT request FROM seeking) AND uid NOT IN seen"
        is_in_place = "answer NOT IN (SELECT answer FROM other.moves)"
        outcome = f"outcome {'=' if is_whole else '<'} {WHOLE}"
        self.ledger.run("DELETE FROM found")
        self._offer("other", f"{asks} AND {outcome} AND state < {REPLACED} AND {is_in_place}", "1")
        self._pair(
            "found", "(SELECT wanted.* FROM seeking CROSS JOIN wanted USING (position))", in_turn
        )
        for values in self.ledger.rows(
            _PAIRS.format(pairs="found", schema="other", whose="listed")
        ):
            yield values[-3], record_of(values)

    def end_other(self, served: Iterable[int]) -> None:
        self.ledger.run(f"""
            INSERT OR IGNORE INTO seen SELECT uid FROM other.jobs JOIN other.answers USING (answer)
            WHERE request IN (SELECT request FROM seeking)
            AND (state = {REPLACED} OR answer IN (SELECT answer FROM found))
        """)
        self.ledger.run_each("DELETE FROM seeking WHERE position = ?", zip(served))

    def commit(self, actions: bytearray, selected: bytearray, job_at: Callable[[int], Job]) -> None:
        """Make the wanted jobs the run's own. `publish.settle` must follow."""
        ledger, archive = self.ledger, f"{ARCHIVE}/{new_run_id()}/"
        ledger.db.create_function("act_on", 1, actions.__getitem__)
        ledger.db.create_function("is_selected", 1, selected.__getitem__)
        ledger.db.create_function("trace_of", 1, lambda job_id: trace_path(name_for(job_id)))
        ledger.db.create_function("archived", 1, lambda at: Place(Place.of(at).name, archive).trace)
        ledger.db.create_function(
            "unchecked", 1, lambda at: jsontext.encode(Score.without_answer(job_at(at)))
        )
        ledger.db.create_function(
            "reopened", 1, lambda it: jsontext.encode(decode_answer(it).reopened())
        )
        with ledger.change():
            ledger.run_script(_COMMIT, first=self.first)
            begin_moves(ledger)

    def _offer(self, schema: str, where: str, may_move: str) -> None:
        self.ledger.run_script(_OFFER.format(schema=schema, where=where, may_move=may_move))

    def _pair(self, pairs: str, jobs: str, in_turn: bool) -> None:
        jobs = f"(SELECT * FROM {jobs} WHERE position NOT IN (SELECT position FROM {pairs}))"
        is_any_left = f"SELECT 1 FROM offered WHERE answer NOT IN (SELECT answer FROM {pairs})"
        for script in (_BY_ID, _BY_OCCURRENCE, *[_IN_TURN] * in_turn):
            if self.ledger.value(is_any_left):
                self.ledger.run_script(script.format(pairs=pairs, jobs=jobs))

    def _is_any_left(self) -> bool:
        query = "SELECT (SELECT count(*) FROM own) < (SELECT count(*) FROM listed)"
        return self.first > 1 and bool(self.ledger.value(query))


def _row(job: Job) -> tuple[object, ...]:
    named = job.index, job.id, job.source_id, int(job.has_id), job.sample, job.variant or ""
    rest = job.query.model, about(job)
    return *named, job.request_key, job.score_key, *rest
