"""All that is known about format 1, in which a run had its rows and no ledger.

Such a folder is only read here. It becomes one of format 2 when its manifest is next saved, so a
kill during an import loses nothing. A run whose ledger was deleted is imported the same way.
"""

import contextlib
import functools
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from batchrun import keys
from batchrun.core import modelname
from batchrun.core.errors import UsageError
from batchrun.core.job import FILE_TOOLS, Job, Rules
from batchrun.core.messages import Json
from batchrun.core.result import LIMITS, Reason, Result, Status, Verdict
from batchrun.store.folder import MANIFEST, RESULTS, SUPERSEDED, Place, name_for, remove
from batchrun.store.ledger import CURRENT, REPLACED, UNSELECTED, WHOLE, Ledger, snapshot
from batchrun.store.ledger import SUPERSEDED as SET_ASIDE
from batchrun.store.records import LIMIT_BEHIND, Answer, Record, Score

if TYPE_CHECKING:
    from batchrun.store.reader import StoredRun

BATCHES = "batches.sqlite"
_REQUEST = "substr(task, 1, instr(task, '#') - 1)"
SUBMITTED = f"SELECT {_REQUEST} FROM requests WHERE coalesce(status, 200) = 200"
_UNSCORED = "unscored.jsonl"  # answers that waited for their scores
_CHANGE = ".change"  # new files, and lists of moves, that a kill kept from taking effect
_DEFAULT_CAP = 4096
# Texts stood in for codes.
_OF_THE_CHECK = "The check "
_OF_A_RULE = (_OF_THE_CHECK, "The answer could not be matched against expect")
_CUT_OFF = "The check gave no verdict."

_NUMBER_REPEATS = f"""
CREATE TEMP TABLE counted (answer INTEGER PRIMARY KEY, n INT, copy INT);
INSERT INTO counted SELECT answer,
    row_number() OVER (PARTITION BY request, sample, variant, state > {CURRENT} ORDER BY position),
    row_number() OVER (PARTITION BY uid ORDER BY state, position) - 1
FROM jobs LEFT JOIN answers USING (answer);
UPDATE jobs SET occurrence = (SELECT n FROM counted WHERE answer = jobs.answer)
WHERE answer IN (SELECT answer FROM counted WHERE n > 1);
UPDATE answers SET uid = uid + (SELECT copy FROM counted WHERE answer = answers.answer)
WHERE answer IN (SELECT answer FROM counted WHERE copy)
"""

Files = Callable[[Iterable[str]], Iterator[tuple[str, Path]]]


class Jobs(Protocol):
    selected: bytearray

    def __iter__(self) -> Iterator[Job]: ...

    def input_files(self, names: Iterable[str]) -> Iterator[tuple[str, Path]]: ...


def upgraded(row: Result) -> Result:
    """A row as it is written today."""
    if row.reason == Reason.CHECK_ERROR:
        row.passed = None
    if row.request_key:
        row.fingerprint = keys.fingerprint(row.request_key, row.score_key)
    return row


def tools_of(run: "StoredRun") -> list[str]:
    """The names of the tools that its jobs had, where its manifest does not list them."""
    if (digests := _raw_manifest(run).get("own_tools")) is not None:
        return list(digests)
    named = set(run.manifest.settings.get("tools") or ()) - {"all"}
    starts = (next(run.all_events(row.trace), {}) for row in run.rows())
    return sorted(named.union(*(start.get("tools", ()) for start in starts)))


def finish_change(run: Path) -> None:
    if not (change := run / _CHANGE).exists():
        return

    def move(source: str, target: str | None) -> None:
        if target is None:
            remove(_inside(run, source))
        elif os.path.lexists(path := _inside(run, source)):
            _inside(run, target).parent.mkdir(0o700, parents=True, exist_ok=True)
            path.rename(run / target)

    for listed in (change / ".away", change / ".clear", None, change / ".back"):
        if listed is None:
            for new in change.glob("[!.]*"):
                new.rename(run / new.name)
        elif listed.exists():
            for line in listed.read_bytes().splitlines():
                move(*msgspec.json.decode(line))
            listed.unlink()
    shutil.rmtree(change)


def remove_leftovers(run: Path) -> None:
    for path in (run / _UNSCORED, *run.glob(f"{BATCHES}*"), *run.glob(".answered-*")):
        remove(path)


def may_answer_any(run: "StoredRun", jobs: Iterable[Job], files: Files) -> bool:
    """A quick look, before a whole run is imported for --reuse."""
    wanted = {key for _, requests, _ in _former_keys(run, jobs, files) for key in requests}
    rows = (row for name in (RESULTS, _UNSCORED, SUPERSEDED) for row in run.rows_in(name))
    return any(
        _is_whole(row) and (not row.request_key or row.request_key in wanted) for row in rows
    )


def convert(run: "StoredRun", ledger: Ledger, then: Jobs | None, now: Jobs | None) -> None:
    """Fill an empty *ledger*. The run's jobs, as they were and are, give its rows today's keys."""
    if (run.path / _CHANGE).exists():
        raise UsageError(f"{run.path} is in the middle of a resume. Let --resume finish it.")
    with ledger.change():
        ledger.run(
            "CREATE TEMP TABLE former (key TEXT PRIMARY KEY, request, is_whole, own_key, rule)"
        )
        for jobs in filter(None, (now, then)):
            query = "INSERT OR IGNORE INTO former VALUES (?, ?, ?, ?, ?)"
            ledger.run_each(query, _translations(run, jobs))
        importer = _Importer(run, ledger)
        importer.add_rows()
        for job in then or ():
            is_owed = then and then.selected[job.index] and run.manifest.state != "finished"
            importer.add_unless_present(job, CURRENT if is_owed else UNSELECTED)
        ledger.run_script(_NUMBER_REPEATS)
    if (run.path / BATCHES).exists():
        with snapshot(run.path / BATCHES) as uri, ledger.attached(uri), ledger.change():
            importer.add_batches()


class _Importer:
    def __init__(self, run: "StoredRun", ledger: Ledger) -> None:
        self._run, self._ledger, self._count = run, ledger, 0
        self._positions = bytearray()
        raw, settings = _raw_manifest(run), run.manifest.settings
        self._made_with: dict[str, str] = {
            f"tool {k}": v for k, v in (raw.get("own_tools") or {}).items()
        }
        self._made_with["grants"] = keys.of_grants(settings)
        if raw.get("env_digest") is not None or not settings.get("env"):
            self._made_with["env"] = str(raw.get("env_digest"))
        if settings.get("schema") is not None:
            self._made_with["schema"] = keys.of_order(settings["schema"])

    def add_rows(self) -> None:
        run = self._run
        waiting = {row.index: row for row in run.rows_in(_UNSCORED)}
        # The first release left superseded rows' files in place, where later rows added to them.
        owners = {row.trace: row.started_at for row in run.rows_in(SUPERSEDED) if _is_at_top(row)}
        doubles = set()  # which a kill could leave in both files
        for row in run.rows_in(RESULTS):
            waiting.pop(row.index, None)
            if row.trace in owners:
                owners[row.trace] = None
                doubles.add((row.trace, row.started_at))
            self._add(row, CURRENT)
        for row in waiting.values():
            self._add(row, CURRENT)
        for row in run.rows_in(SUPERSEDED):
            if (row.trace, row.started_at) not in doubles:
                is_shared = _is_at_top(row) and owners[row.trace] != row.started_at
                is_lost = (is_shared and row.artifacts) or not row.trace
                row.trace = None if is_shared else row.trace
                self._add(row, REPLACED if is_lost else SET_ASIDE)

    def add_unless_present(self, job: Job, state: int) -> None:
        if job.index >= len(self._positions) or not self._positions[job.index]:
            self._count += 1
            self._ledger.add_jobs([(Record.of(job, self._count), job.score_key, state)])

    def add_batches(self) -> None:
        ledger = self._ledger
        if not ledger.value("SELECT 1 FROM other.sqlite_master"):
            return
        ledger.run("CREATE INDEX by_id ON jobs (id)")
        for task, job_id in list(ledger.rows("SELECT DISTINCT task, job FROM other.requests")):
            key, _, sample = task.partition("#")
            key = ledger.value("SELECT request FROM former WHERE key = ?", key) or key
            whose = f"FROM jobs WHERE (id, request) = (?, ?) AND state <= {CURRENT}"
            if not (number := ledger.value(f"SELECT answer {whose}", job_id, key)):
                number = self._count = self._count + 1
                named = job_id, job_id.partition("#")[0], int(sample), "", ""
                ledger.add_jobs(
                    [(Record(number, 0, *named, key, None, {}, (), (), ""), None, SET_ASIDE)]
                )
            # A kill could come between a row and the removal of its replies.
            outcome = ledger.value("SELECT outcome FROM answers WHERE answer = ?", number)
            ledger.run(
                "INSERT INTO requests SELECT ?, step, cap, guess, batch, line, status, body "
                "FROM other.requests WHERE (task, job) = (?, ?) AND (status IS NULL OR ?)",
                *(number, task, job_id, outcome != WHOLE),
            )
        ledger.run_script(f"""
            DROP INDEX by_id;
            UPDATE jobs SET state = {CURRENT}
            WHERE state = {UNSELECTED} AND answer IN (SELECT answer FROM requests);
            INSERT INTO batches SELECT name, record FROM other.batches ORDER BY rowid;
            INSERT INTO facts SELECT name, value FROM other.facts
        """)

    def _add(self, row: Result, state: int) -> None:
        self._count += 1
        if state == CURRENT:
            self._positions.extend(bytes(max(0, row.index + 1 - len(self._positions))))
            self._positions[row.index] = 1
        query = "SELECT * FROM former WHERE key IN (?, ?) ORDER BY key != ?"
        found = self._ledger.rows(query, row.fingerprint, row.request_key, row.fingerprint)
        unknown = None, row.request_key or row.fingerprint, False, None, "check"
        _, request, has_its_rules, own_key, rule = [*found, unknown][0]
        score_key = row.score_key
        if (
            score_key is None and row.passed is not None and not row.review
        ):  # the first release had only `passed`
            score_key = own_key if has_its_rules else row.fingerprint
            if _is_whole(row):
                passed = None if row.reason else row.passed
                row.scores = [Verdict(rule, passed, None if row.reason else float(row.passed))]
                row.scores[0].note = row.error
        named = row.index, row.id, row.source_id, row.sample, row.variant or "", row.model or ""
        record = Record(
            self._count, *named, request, score_key, row.metadata, (), tuple(row.parents)
        )
        is_usual = state == CURRENT and row.trace in (None, Place(name_for(row.id)).trace)
        record.trace = None if is_usual else row.trace or ""
        if row.status is not Status.PENDING or row.trace or row.attempts:
            record.answer = self._answer(row)
            # An answer that was reused is the same one in both runs.
            said = f"{request} {row.sample} {row.output}".encode()
            record.uid = int.from_bytes(hashlib.sha256(said).digest()[:7])
        if score_key and row.status is not Status.PENDING:
            warnings = [each for each in row.warnings if each.startswith(_OF_THE_CHECK)]
            was_cut_off = (row.error or "").startswith(_CUT_OFF)
            record.score = Score(row.scores, warnings, was_cut_off, made_with="format 1")
            record.score.expected = row.expected or {}
        self._ledger.add_jobs([(record, own_key if has_its_rules else score_key, state)])
        self._ledger.add_answers([record])
        self._ledger.add_scores([record])

    def _answer(self, row: Result) -> Answer:
        run, settings = self._run, self._run.manifest.settings
        alike = set(Answer.__struct_fields__) & set(Result.__struct_fields__)
        answer = Answer(**{name: getattr(row, name) for name in alike}, made_with=self._made_with)
        if row.review:
            answer.data, answer.mark = row.review.data, row.review.mark
        answer.has_ended = row.status is not Status.PENDING or bool(row.scores)
        if _is_whole(row) or not answer.has_ended:
            answer.reason = answer.error = None
        depth = 4 if Place.of(row.trace or "").archive else 2
        answer.artifacts = [path.split("/", depth)[-1] for path in row.artifacts if row.trace]
        answer.warnings = [each for each in row.warnings if not each.startswith(_OF_THE_CHECK)]
        answer.run_id = None if row.run_id == run.manifest.run_id else row.run_id
        if row.reused_from:
            answer.input_tokens, answer.cost_usd = row.saved_input_tokens, row.saved_usd
            answer.output_tokens = row.saved_output_tokens
        providers = {
            modelname.endpoint_of(each or "") for each in (row.model, settings.get("model"))
        }
        if len(providers) == 1 and not row.reused_from:
            answer.address = answer.address or settings.get("base_url")
        if name := LIMIT_BEHIND.get(answer.reason):
            for event in run.all_events(row.trace):
                answer.limit = event["limits"].get(name) if "limits" in event else answer.limit
            answer.is_default_limit = (name, answer.limit) == ("max_tokens", _DEFAULT_CAP)
        return answer


def _is_whole(row: Result) -> bool:
    if row.status is Status.OK or (row.scores and row.reason not in LIMITS):
        return True
    return row.reason == Reason.CHECK_ERROR and (row.error or "").startswith(_OF_A_RULE)


def _is_at_top(row: Result) -> bool:
    return row.trace is not None and not Place.of(row.trace).archive


def _translations(run: "StoredRun", jobs: Jobs) -> Iterator[tuple[Any, ...]]:
    for job, requests, fingerprints in _former_keys(run, jobs, jobs.input_files):
        rest = job.score_key, "".join(job.rules.names[-1:])
        yield from ((key, job.request_key, True, *rest) for key in fingerprints)
        yield from ((key, job.request_key, False, *rest) for key in requests)


def _former_keys(
    run: "StoredRun", jobs: Iterable[Job], files: Files
) -> Iterator[tuple[Job, list[str], list[str]]]:
    """Each job, with the request keys and the fingerprints that it may have had in *run*."""
    settings, digest = run.manifest.settings, functools.lru_cache(1024)(_digest_of_inputs)
    is_of_data = settings.get("template") is not None or settings.get("fill")
    for job in jobs:
        if job.problem:
            continue
        forms = [asked := keys.asked(job)]
        if job.environment.inputs and run.manifest.format == 1:
            with contextlib.suppress(ValueError, OSError):
                asked["inputs"] = digest(files, job.environment.inputs)
        if is_of_data and settings.get("tools") is None:  # rows of data had the file tools
            forms.append(asked | {"tools": sorted({*job.query.tools, *FILE_TOOLS})})
        rules = keys.set_fields(job, keys.RULES) if job.rules != Rules() else {}
        yield job, list(map(keys.of_value, forms)), [keys.of_value(f | rules) for f in forms]


def _digest_of_inputs(files: Files, names: tuple[str, ...]) -> str:
    """It followed links, and left out modes and the samples of .env in a folder."""
    digest = hashlib.sha256()
    for name, path in files(names):
        if name in names or not path.name.lower().startswith(".env."):
            with path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").digest()
            digest.update(os.fsencode(name) + b"\0" + content)
    return digest.hexdigest()


def _raw_manifest(run: "StoredRun") -> Json:
    return msgspec.json.decode((run.path / MANIFEST).read_bytes(), type=Json)


def _inside(run: Path, relative: str) -> Path:
    if not (path := run / relative).parent.resolve().is_relative_to(run.resolve()) or (
        path.name == ".."
    ):
        raise UsageError(f"{run / _CHANGE} names a path outside the run. Remove it.")
    return path
