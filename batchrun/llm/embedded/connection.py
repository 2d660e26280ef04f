"""The embedded model: a child process that answers in chat completions' frames, over pipes.

The engine's calls block, so only as a child can it be timed out, interrupted and outlived.
"""

import contextlib
import errno
import importlib.util
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import anyio
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream

from batchrun.core import jsontext
from batchrun.core.errors import RunStopped, TransientModelError, UsageError
from batchrun.core.messages import Json, Reply
from batchrun.core.result import StopReason
from batchrun.llm import failures
from batchrun.llm.embedded.weights import Weights
from batchrun.llm.endpoints import Endpoint
from batchrun.llm.reading import Reader, ServerSaidError
from batchrun.settings.sources import Config

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_ENGINE = os.path.join(os.path.dirname(__file__), "engine.py")
_PIPE_ERRORS = (anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)
# 16-bit arithmetic is very slow on a CPU. Large models are quantized; small ones, which would
# not survive that, run in 32 bits.
_SMALL_WEIGHTS_BYTES = 2**30
_LIGHTER = "Lighter: -m ollama:NAME, or a smaller local:HUB_ID."


class _RefusedError(Exception):
    """The engine has said why it cannot do a step."""

    def __init__(self, failed: str, reason: str) -> None:
        super().__init__(jsontext.shorten(failed))
        self.reason = StopReason(reason)


class LocalConnection:
    """One loaded model, which takes one request at a time."""

    def __init__(self, name: str, config: Config, say: Callable[[str], None]) -> None:
        if not all(map(importlib.util.find_spec, ("mistralrs", "huggingface_hub"))):
            raise UsageError(
                "The embedded model needs the `local` extra: pip install '.[local]' in batchrun's "
                "folder. Or name a server's model, such as -m ollama:qwen3:0.6b."
            )
        self._name = os.path.expanduser(name) or DEFAULT_MODEL
        self._environ = {"RUST_LOG": "error", "HF_HUB_DISABLE_TELEMETRY": "1", **config.environ}
        self._config = config
        self._say = say
        self._opening = anyio.Lock()
        self._numbers = itertools.count(1)
        self._process: Process | None = None
        self._context_tokens: int | None = None

    async def open(self) -> None:
        async with self._opening:
            if self._process is not None:
                return
            async with contextlib.AsyncExitStack() as on_failure:
                on_failure.push_async_callback(self.aclose)
                await self._prepare()
                on_failure.pop_all()

    async def _prepare(self) -> None:
        try:
            model = await self._start(step="fetch")
            await self.aclose()
            self._context_tokens = model["context_tokens"]
            if model["bytes"] < _SMALL_WEIGHTS_BYTES:
                await self._load(model["folder"], is_small=True)
            else:
                await self._load_quantized(model["folder"], model["bytes"], model["share_at_once"])
        except _RefusedError as exc:
            raise RunStopped(
                exc.reason,
                f"Cannot load {self._name}: {exc} "
                "Check the name, the network and the free disk space.",
            ) from exc

    async def _load(
        self, folder: str, is_small: bool = False, kept: str | None = None, status: str = ""
    ) -> None:
        self._say(status or f"Loading {self._name}")
        await self._start(step="serve", folder=folder, is_small=is_small, kept=kept)

    async def _load_quantized(self, folder: str, size: int, share_at_once: float) -> None:
        """From the cache, where the weights are put if need be; failing that, in memory."""

        async def quantize(into: Path) -> None:
            peak = 2 * size * share_at_once  # the engine both maps its input and copies it
            self._say(f"Quantizing once, in about {peak / 1e9:.0f} GB of memory. {_LIGHTER}")
            try:
                await self._start(step="quantize", folder=folder, into=str(into))
            except _RefusedError as exc:
                raise OSError(errno.EIO, str(exc)) from exc
            finally:
                await self.aclose()

        weights = Weights(self._config, self._name, Path(folder))
        waiting = f"Waiting for another run to quantize {self._name}"
        try:
            kept = await weights.hold(size, quantize, lambda: self._say(waiting))
            await self._load(folder, kept=str(kept))
            return
        except OSError as exc:
            why = exc.strerror
        except _RefusedError as exc:
            with contextlib.suppress(OSError):
                weights.slot.discard()
            why = str(exc)
        finally:
            weights.slot.unlock()
        status = (
            f"Cannot keep the quantized weights, so loading takes about {2.4 * size / 1e9:.0f} GB "
            f"of memory. {weights.cache}: {why}"
        )
        await self._load(folder, status=status)

    async def _start(self, **task: object) -> Json:
        """Put a new process in the last one's place, and wait until it has done *task*."""
        await self.aclose()
        with tempfile.TemporaryFile() as log:
            self._process = process = await anyio.open_process(
                [sys.executable, "-P", _ENGINE, json.dumps(task), self._name, str(os.getpid())],
                stderr=log,
                env=self._environ,
                start_new_session=True,
            )
            assert process.stdin and process.stdout
            self._requests, self._lines = process.stdin, BufferedByteReceiveStream(process.stdout)
            try:
                while "status" in (message := await self._receive()):
                    self._say(message["status"])
                if "failed" in message:
                    raise _RefusedError(**message)
            except _PIPE_ERRORS as exc:
                log.seek(0)
                said = jsontext.shorten(log.read()[-300:].decode(errors="replace"))
                raise RunStopped(
                    StopReason.SERVER_DOWN,
                    f"The embedded engine died while loading {self._name}; it may have run out "
                    f"of memory. {_LIGHTER} {said}",
                ) from exc
        return message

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
