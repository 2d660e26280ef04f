"""The embedded model: a child process that answers in chat completions' frames, over pipes.

The engine's calls block, so only as a child can it be timed out, interrupted and outlived.
"""

import contextlib
import importlib.util
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Callable, Mapping

import anyio
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream

from batchrun.core import jsontext
from batchrun.core.errors import RunStopped, TransientModelError, UsageError
from batchrun.core.messages import Json, Reply
from batchrun.core.result import StopReason
from batchrun.providers import failures
from batchrun.providers.endpoints import Endpoint
from batchrun.providers.reading import Reader, ServerSaidError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_ENGINE = os.path.join(os.path.dirname(__file__), "engine.py")
_PIPE_ERRORS = (anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


class LocalConnection:
    """One loaded model, which takes one request at a time."""

    def __init__(self, name: str, environ: Mapping[str, str], say: Callable[[str], None]) -> None:
        if not all(map(importlib.util.find_spec, ("mistralrs", "huggingface_hub"))):
            raise UsageError(
                "The embedded model needs the `local` extra: pip install '.[local]' in batchrun's "
                "folder. Or name a server's model, such as -m ollama:qwen3:0.6b."
            )
        self._name = os.path.expanduser(name) or DEFAULT_MODEL
        self._environ = {"RUST_LOG": "error", "HF_HUB_DISABLE_TELEMETRY": "1", **environ}
        self._say = say
        self._numbers = itertools.count(1)
        self._process: Process | None = None
        self._context_tokens: int | None = None

    async def open(self) -> None:
        if self._process is not None:
            return
        with tempfile.TemporaryFile() as log:
            self._process = process = await anyio.open_process(
                [sys.executable, "-P", _ENGINE, self._name, str(os.getpid())],
                stderr=log,
                env=self._environ,
                start_new_session=True,
            )
            assert process.stdin and process.stdout
            self._requests, self._lines = process.stdin, BufferedByteReceiveStream(process.stdout)
            try:
                while "status" in (message := await self._receive()):
                    self._say(message["status"])
            except _PIPE_ERRORS as exc:
                log.seek(0)
                said = jsontext.shorten(log.read()[-300:].decode(errors="replace"))
                raise RunStopped(
                    StopReason.SERVER_DOWN,
                    f"The embedded engine died while loading {self._name}; it may have run out "
                    f"of memory. {said}",
                ) from exc
        if "failed" in message:
            raise RunStopped(
                StopReason(message["reason"]),
                f"Cannot load {self._name}: {jsontext.shorten(message['failed'])} "
                "Check the name, the network and the free disk space.",
            )
        self._context_tokens = message["context_tokens"]

    async def send(self, path: str, body: bytes, reader: Reader) -> Reply:
        # Any new line makes the engine drop the reply that it is writing.
        number = next(self._numbers)
        reader.context_tokens = self._context_tokens
        try:
            with anyio.CancelScope(shield=True):  # half a line would garble the next one
                await self._requests.send(b'{"number":%d,"body":%s}\n' % (number, body))
            while reader.finish is None:
                if (message := await self._receive()).get("number") == number:
                    reader.feed(json.dumps(message["frame"]).encode())
                if reader.error:
                    raise reader.error
        except ServerSaidError as exc:
            raise failures.classify(200, exc.body, {}, Endpoint("local")) from exc
        except _PIPE_ERRORS as exc:
            await self.aclose()
            raise TransientModelError("The embedded engine died, perhaps out of memory.") from exc
        return reader.reply()

    async def _receive(self) -> Json:
        message: Json = json.loads(await self._lines.receive_until(b"\n", 2**26))
        return message

    async def list_models(self) -> None:
        return None

    async def has_vision(self, model: str) -> bool:
        return False

    async def aclose(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            with anyio.CancelScope(shield=True):
                await process.aclose()
