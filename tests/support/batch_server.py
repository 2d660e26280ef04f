"""OpenAI's and Anthropic's batch APIs on loopback, with the scripted server's replies.

A script may return a `Say`, a `Raw` error, EXPIRE or VANISH. The official SDKs are run against
this, so that it does not merely agree with our client.
"""

import email.parser
import email.policy
import itertools
import json
import re
import threading
import time
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlsplit

from tests.support import wire
from tests.support.server import RESET, Raw, Request, Server, _Handler
from tests.support.wire import Say

EXPIRE, VANISH = "expire", "vanish"  # a line that says so, and no line at all
MODELS = {"openai": "openai:m", "anthropic": "anthropic:m"}
_STAMP = "2026-01-01T00:00:00Z"


@dataclass
class Batch:
    id: str
    path: str
    entries: list  # of (custom_id, body)
    size: int
    file: str | None = None
    metadata: dict | None = None
    outcomes: dict = field(default_factory=dict)  # of the requests that have run, by custom_id
    state: str = "in_progress"
    errors: list | None = None
    results: tuple = (None, None)  # the ids of OpenAI's two files


def error(status, message, kind="invalid_request_error", **fields):
    return Raw(status, {"type": "error", "error": {"type": kind, "message": message, **fields}})


class BatchServer(Server):
    def __init__(self):
        self.batches, self.files = {}, {}
        self.batched = []  # the requests that ran in a batch. `requests` has the live ones.
        self.calls = []  # of (route, headers)
        self.is_holding = False  # whether a batch stays open when it is polled
        self.before = lambda route: None  # may return a Raw or RESET, in place of the call
        self.after = lambda route, reply: reply
        self.validate = lambda batch: None  # may return OpenAI's errors for the whole batch
        self.results_host = None
        self.page_size = 2
        self.lock = threading.RLock()
        self._numbers = itertools.count(1)
        super().__init__()

    def start(self):
        super().start()
        self._http.RequestHandlerClass = _BatchHandler

    @property
    def sizes(self):
        return [len(batch.entries) for batch in self.batches.values()]

    @property
    def paid(self):
        return sorted(request.prompt for request in self.batched)

    def work(self, batch, count=None):
        """Run the first *count* requests of a batch."""
        with self.lock:
            for custom_id, body in batch.entries[:count]:
                if custom_id not in batch.outcomes:
                    request = Request(batch.path, {}, json.dumps(body).encode(), time.monotonic())
                    self.tries[key := (str(request.prompt), len(request.messages))] += 1
                    request.tries = self.tries[key]
                    batch.outcomes[custom_id] = self.script(request)
                    self.batched.append(request)

    def _advance(self, batch):
        if batch.state == "cancelling":
            self._end(batch, "cancelled")
        elif batch.state == "in_progress" and not self.is_holding:
            if errors := self.validate(batch):
                batch.state, batch.errors = "failed", errors
            else:
                self.work(batch)
                self._end(batch, "expired" if EXPIRE in batch.outcomes.values() else "completed")

    def _end(self, batch, state):
        batch.state = state
        if batch.file:
            files = [], []
            for custom_id, outcome in self._outcomes(batch):
                line = {
                    "id": "batch_req_1",
                    "custom_id": custom_id,
                    "response": None,
                    "error": None,
                }
                if isinstance(outcome, str):
                    line["error"] = {"code": f"batch_{outcome}", "message": "It did not run."}
                else:
                    reply = outcome if isinstance(outcome, Raw) else _whole(batch, outcome)
                    line["response"] = {"status_code": reply.status, "body": reply.body}
                files[not isinstance(outcome, Say)].append(line)
            batch.results = [
                self._keep("out.jsonl", "batch_output", _jsonl(lines)) if lines else None
                for lines in files
            ]

    def _outcomes(self, batch):
        for custom_id, _ in reversed(batch.entries):  # any order is allowed
            if (outcome := batch.outcomes.get(custom_id, "cancelled")) != VANISH:
                yield custom_id, "expired" if outcome == EXPIRE else outcome

    def _keep(self, name, purpose, content):
        self.files[id := f"file-{next(self._numbers)}"] = name, purpose, content
        return id

    def _add(self, prefix, path, entries, size, **fields):
        ids = [custom_id for custom_id, _ in entries]
        if len(set(ids)) < len(ids) or not all(re.fullmatch(r"[\w-]{1,64}", id) for id in ids):
            return error(400, "Each custom_id must be unique and plain.")
        if not entries or any(body.get("stream") for _, body in entries):
            return error(400, "A batch needs requests, and cannot stream.")
        batch = Batch(f"{prefix}_{next(self._numbers)}", path, entries, size, **fields)
        self.batches[batch.id] = batch
        return self._shown(batch)

    def _page(self, items, query, cursor):
        ids = [item["id"] for item in items]
        start = ids.index(query[cursor]) + 1 if cursor in query else 0
        end = start + min(int(query.get("limit", 20)), self.page_size)
        data, shown = items[start:end], ids[start:end] or [None]
        ends = {"first_id": shown[0], "last_id": shown[-1]}
        return {"object": "list", "data": data, "has_more": end < len(items), **ends}

    def _shown(self, batch):
        outcomes, total = list(batch.outcomes.values()), len(batch.entries)
        ok = sum(isinstance(outcome, Say) for outcome in outcomes)
        if batch.file:
            return {
                "id": batch.id,
                "object": "batch",
                "endpoint": batch.path,
                "completion_window": "24h",
                "created_at": 1,
                "input_file_id": batch.file,
                "output_file_id": batch.results[0],
                "error_file_id": batch.results[1],
                "status": batch.state,
                "metadata": batch.metadata,
                "errors": batch.errors and {"object": "list", "data": batch.errors},
                "request_counts": {"total": total, "completed": ok, "failed": len(outcomes) - ok},
            }
        state = {"in_progress": "in_progress", "cancelling": "canceling"}.get(batch.state, "ended")
        errored = sum(isinstance(outcome, Raw) for outcome in outcomes)
        counts = {"succeeded": ok, "errored": errored, "canceled": total - len(outcomes)}
        counts |= {"expired": len(outcomes) - ok - errored, "processing": 0}
        if state != "ended":
            counts = dict.fromkeys(counts, 0) | {"processing": total}
        url = f"{self.results_host or self.url}/messages/batches/{batch.id}/results"
        return {
            "id": batch.id,
            "type": "message_batch",
            "created_at": _STAMP,
            "expires_at": _STAMP,
            "processing_status": state,
            "request_counts": counts,
            "results_url": url if state == "ended" else None,
        }

    def _file(self, id):
        name, purpose, content = self.files[id]
        fields = {"object": "file", "created_at": 1, "status": "processed", "bytes": len(content)}
        return {"id": id, "filename": name, "purpose": purpose, **fields}

    # The routes. One that meets an unknown id raises KeyError.

    def upload(self, call):
        head = f"content-type: {call.headers['content-type']}\r\n\r\n".encode()
        form = email.parser.BytesParser(policy=email.policy.HTTP).parsebytes(head + call.data)
        parts = {p.get_param("name", header="content-disposition"): p for p in form.iter_parts()}
        file, purpose = parts["file"], parts["purpose"].get_payload()
        return self._file(self._keep(file.get_filename(), purpose, file.get_payload(decode=True)))

    def list_files(self, call):
        wanted = [id for id, file in self.files.items() if file[1] == call.query["purpose"]]
        return self._page(list(map(self._file, reversed(wanted))), call.query, "after")

    def delete(self, call):
        del self.files[call.id]
        return {"id": call.id, "object": "file", "deleted": True}

    def results(self, call):
        if call.id.startswith("file-"):
            return Raw(body=self.files[call.id][2])
        batch, lines = self.batches[call.id], []
        for custom_id, outcome in self._outcomes(batch):
            if isinstance(outcome, Say):
                result = {"type": "succeeded", "message": _whole(batch, outcome).body}
            elif isinstance(outcome, Raw):
                result = {"type": "errored", "error": outcome.body}
            else:
                result = {"type": outcome.replace("ll", "l")}
            lines.append({"custom_id": custom_id, "result": result})
        return Raw(body=_jsonl(lines), headers={"content-type": "application/binary"})

    def create(self, call):
        given = json.loads(call.data)
        if call.is_anthropic:
            entries = [(entry["custom_id"], entry["params"]) for entry in given["requests"]]
            return self._add("msgbatch", "/v1/messages", entries, len(call.data))
        _, purpose, content = self.files[file := given["input_file_id"]]
        lines, path = list(map(json.loads, content.splitlines())), given["endpoint"]
        kinds = {(line["method"], line["url"], line["body"]["model"]) for line in lines}
        if [kind[:2] for kind in kinds] != [("POST", path)] or path not in wire.BY_PATH:
            return error(400, "A file must have one endpoint and one model.")
        if (purpose, given["completion_window"]) != ("batch", "24h"):
            return error(400, "The purpose or the window is wrong.")
        entries = [(line["custom_id"], line["body"]) for line in lines]
        metadata = given.get("metadata")
        return self._add("batch", path, entries, len(content), file=file, metadata=metadata)

    def list_batches(self, call):
        own = [b for b in reversed(self.batches.values()) if call.is_anthropic == (not b.file)]
        cursor = "after_id" if call.is_anthropic else "after"
        return self._page(list(map(self._shown, own)), call.query, cursor)

    def poll(self, call):
        self._advance(batch := self.batches[call.id])
        return self._shown(batch)

    def cancel(self, call):
        if (batch := self.batches[call.id]).state != "in_progress":
            return error(400, f"Cannot cancel a batch that is {batch.state}.")
        batch.state = "cancelling"
        return self._shown(batch)


def _whole(batch, say):
    return Raw(body=wire.BY_PATH[batch.path](say)[1])


def _jsonl(lines):
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


_ROUTES = {
    "upload": r"POST /v1/files()",
    "list_files": r"GET /v1/files()",
    "delete": r"DELETE /v1/files/([\w-]+)",
    "results": r"GET /v1/(?:files/(?=.*content$)|messages/batches/(?=.*results$))([\w-]+)/\w+",
    "create": r"POST /v1(?:/messages)?/batches()",
    "list_batches": r"GET /v1(?:/messages)?/batches()",
    "poll": r"GET /v1(?:/messages)?/batches/(\w+)",
    "cancel": r"POST /v1(?:/messages)?/batches/(\w+)/cancel",
}


class _BatchHandler(_Handler):
    def do_GET(self):
        self._serve() or super().do_GET()

    def do_POST(self):
        self._serve() or super().do_POST()

    def do_DELETE(self):
        self._serve()

    def _serve(self):
        owner, url = self.owner, urlsplit(self.path)
        for route, pattern in _ROUTES.items():  # noqa: B007
            if match := re.fullmatch(pattern, f"{self.command} {url.path}"):
                break
        else:
            return False
        self.data = self.rfile.read(size := int(self.headers.get("content-length", 0)))
        self.id, self.query = match[1], dict(parse_qsl(url.query))
        self.is_anthropic = "/messages/" in url.path
        owner.calls.append((route, {name.lower(): v for name, v in self.headers.items()}))
        if not (reply := RESET if len(self.data) < size else owner.before(route)):
            with owner.lock:
                try:
                    reply = getattr(owner, route)(self)
                except KeyError as exc:
                    reply = error(404, f"No such thing: {exc}.", "not_found_error")
            reply = owner.after(route, reply if isinstance(reply, Raw) else Raw(body=reply))
        self._break_off(reply) if reply == RESET else self._send_raw(reply)
        return True
