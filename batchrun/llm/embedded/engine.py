"""The embedded engine's process: `engine.py TASK MODEL PARENT_PID`, one JSON message a line.

It fetches a model, quantizes one or serves one, so each step's memory goes with its process.
It is run as a script and imports nothing from batchrun.
"""

import ctypes
import errno
import io
import json
import os
import queue
import re
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Tensors = dict[str, tuple[Json, Path, int, int]]  # header entry, file, offset and size, by name

PR_SET_PDEATHSIG = 1
_WEIGHT_FILES = ["*.safetensors", "*.json", "*.txt", "*.jinja", "*.model"]
_QUANTIZATION = "Q4K"
_LAYERS_AT_ONCE = 6
_SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "min_p")
_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")
_CALL_MARK = "<tool_call>"


class Channel:
    """The pipes to the runner. Standard output is taken from libraries, which print to it."""

    def __init__(self) -> None:
        self._out = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        self._mutex = threading.Lock()
        self.requests: queue.SimpleQueue[Json] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, **message: Any) -> None:
        with self._mutex:
            self._out.write(json.dumps(message) + "\n")
            self._out.flush()

    def _listen(self) -> None:
        for line in sys.stdin.buffer:
            self.requests.put(json.loads(line))
        os._exit(0)


def download(name: str, channel: Channel) -> Path:
    from huggingface_hub import snapshot_download
    from tqdm.auto import tqdm

    class Progress(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "file": io.StringIO(), "mininterval": 0.5})

        def display(self, *args: Any, **options: Any) -> None:
            # A full bar is drawn once more when it is collected, by which time loading has begun.
            total = self.total or 0
            is_under_way = 1e7 < self.n < total
            if self.unit == "B" and is_under_way and "Downloading" not in self.desc:
                sizes = f"{self.n / 1e6:,.0f} of {total / 1e6:,.0f} MB"
                channel.send(status=f"Downloading {name}: {sizes}")

    options: Json = {"allow_patterns": _WEIGHT_FILES, "ignore_patterns": ["*/*"]}
    channel.send(status=f"Fetching {name}")
    return Path(snapshot_download(name, tqdm_class=Progress, **options))


def quantize(folder: Path, into: Path) -> None:
    """The engine both maps and copies all that it is given, so it gets a few layers at a time."""
    if _share_at_once(folder) == 1:
        _write_uqff(folder, into)
        return
    config, tensors = _config(folder), _tensors(folder.glob("model*.safetensors"))
    quantized: Tensors = {}
    residual: Tensors = {}
    with tempfile.TemporaryDirectory(dir=into) as scratch:
        (part := Path(scratch, "part")).mkdir()
        for path in folder.iterdir():
            if path.suffix in (".json", ".jinja") and not path.name.endswith(".index.json"):
                shutil.copyfile(path, part / path.name)
        for first in range(0, config["num_hidden_layers"], _LAYERS_AT_ONCE):
            count = min(_LAYERS_AT_ONCE, config["num_hidden_layers"] - first)
            (part / "config.json").write_text(json.dumps(config | {"num_hidden_layers": count}))
            _save(_renumber(tensors, range(first, first + count), 0), part / "model.safetensors")
            (made := Path(scratch, str(first))).mkdir()
            _write_uqff(part, made)
            quantized |= _renumber(_tensors(made.glob("*.uqff")), range(count), first)
            residual |= _renumber(_tensors(made.glob("*.safetensors")), range(count), first)
        (part / "model.safetensors").unlink()
        shutil.copytree(part, into, dirs_exist_ok=True)
        shutil.copyfile(folder / "config.json", into / "config.json")
        _save(quantized, into / "weights-0.uqff")
        _save(residual, into / "residual.safetensors")


def _share_at_once(folder: Path) -> float:
    config = _config(folder)
    # Only where all layers are alike can some of them pass for a model.
    if config.get("model_type") != "llama" or "quantization_config" in config:
        return 1
    return min(1, _LAYERS_AT_ONCE / int(config["num_hidden_layers"]))


def _write_uqff(folder: Path, into: Path) -> None:
    from mistralrs import ModelDType, Runner, Which

    # The engine would widen the weights to 32 bits first.
    config = _config(folder)
    stored = {"bfloat16": ModelDType.BF16, "float16": ModelDType.F16}
    dtype = stored.get(config.get("dtype") or config.get("torch_dtype", ""), ModelDType.Auto)
    which: Any = Which.Plain(str(folder), dtype=dtype, write_uqff=f"{into}/weights.uqff")
    Runner(which=which, in_situ_quant=_QUANTIZATION, token_source="none")


def _tensors(paths: Iterable[Path]) -> Tensors:
    """Index safetensors files, which UQFF files are too. That format's library reads them whole."""
    found: Tensors = {}
    for path in paths:
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                start, end = entry["data_offsets"]
                found[name] = (entry, path, file.tell() + start, end - start)
    return found


def _renumber(tensors: Tensors, layers: range, first: int) -> Tensors:
    """Only *layers*, counted from *first*, and what belongs to no layer."""
    chosen: Tensors = {}
    for name, tensor in tensors.items():
        if not (match := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name)):
            chosen[name] = tensor
        elif (layer := int(match[1])) in layers:
            chosen[f"model.layers.{layer - layers.start + first}.{match[2]}"] = tensor
    return chosen


def _save(tensors: Tensors, target: Path) -> None:
    header, end = {}, 0
    for name, (entry, _, _, size) in tensors.items():
        header[name] = entry | {"data_offsets": [end, end := end + size]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # aligns the numbers
    with target.open("wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for _, path, start, size in tensors.values():
            with path.open("rb") as file:
                file.seek(start)
                out.write(file.read(size))


def load(name: str, folder: Path, is_small: bool, kept: str | None) -> Any:
    from mistralrs import ModelDType, Runner, Which

    # SmolLM2's own chat template ignores tools.
    is_smollm2 = "smollm2" in f"{name} {_config(folder).get('_name_or_path')}".lower()
    which: Any = Which.Plain(
        kept or str(folder),
        dtype=ModelDType.F32 if is_small else ModelDType.Auto,
        from_uqff="weights-0.uqff" if kept else None,  # the first shard leads to the rest
    )
    return Runner(
        which=which,
        in_situ_quant=None if is_small or kept else _QUANTIZATION,
        jinja_explicit=str(Path(__file__).with_name("smollm2.jinja")) if is_smollm2 else None,
        prefix_cache_n=0,  # on a CPU it never evicts, so memory would grow with every request
        token_source="none",
    )


def _config(folder: Path) -> Json:
    config: Json = json.loads((folder / "config.json").read_text())
    return config


def generate(runner: Any, body: Json) -> Iterator[Json]:
    """Answer a chat completions request with that protocol's frames."""
    from mistralrs import ChatCompletionRequest, ToolChoice

    options = {name: body[name] for name in (*_SAMPLING, *_PENALTIES) if name in body}
    options["stop_seqs"] = [stop] if isinstance(stop := body.get("stop"), str) else stop
    options["enable_thinking"] = body.get("chat_template_kwargs", {}).get("enable_thinking")
    if tools := body.get("tools"):
        options |= {"tool_schemas": list(map(json.dumps, tools)), "tool_choice": ToolChoice.Auto}
    if shape := body.get("response_format", {}).get("json_schema"):
        options |= {"grammar_type": "json_schema", "grammar": json.dumps(shape["schema"])}
    messages = list(map(_as_plain_text, body["messages"]))
    request = ChatCompletionRequest(messages=messages, model="default", stream=True, **options)
    held = ""  # text that may be the opening of a tool call, which the engine lets through
    for chunk in runner.send_chat_completion_request(request):
        choice = chunk.choices[0]
        calls = [
            {"id": call.id, "function": {"name": f.name, "arguments": f.arguments}}
            for call in choice.delta.tool_calls or ()
            for f in [call.function]
        ]
        held += choice.delta.content or ""
        is_opening = _CALL_MARK.startswith(held.strip())
        text = ""
        if not is_opening or (choice.finish_reason and not calls):
            text, held = held, ""
        delta = {"content": text, "reasoning_content": choice.delta.reasoning_content}
        frame: Json = {
            "choices": [
                {"delta": {**delta, "tool_calls": calls}, "finish_reason": choice.finish_reason}
            ]
        }
        if usage := getattr(chunk, "usage", None):
            counts = ("prompt_tokens", "completion_tokens")
            frame["usage"] = {name: getattr(usage, name) for name in counts}
        yield frame
        if choice.finish_reason:
            return
    yield {"error": "the engine ended its reply early"}


def _as_plain_text(message: Json) -> Json:
    content = message.get("content", "")
    if isinstance(content, list):
        if any(part["type"] != "text" for part in content):
            raise ValueError("the embedded engine takes only text")
        content = "\n".join(part["text"] for part in content)
    return {**message, "content": content}


def main() -> None:
    task, name, parent = json.loads(sys.argv[1]), *sys.argv[2:]
    if sys.platform == "linux":
        # The listening thread cannot run while the engine loads.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(parent):
        return
    channel = Channel()
    try:
        if task["step"] == "fetch":
            folder = Path(name) if os.path.isdir(name) else download(name, channel)
            channel.send(
                folder=str(folder),
                bytes=sum(path.stat().st_size for path in folder.glob("*.safetensors")),
                share_at_once=_share_at_once(folder),
                context_tokens=_config(folder).get("max_position_embeddings"),
            )
        elif task["step"] == "quantize":
            quantize(Path(task["folder"]), Path(task["into"]))
            channel.send()
        else:
            runner = load(name, Path(task["folder"]), task["is_small"], task["kept"])
            channel.send()
    except BaseException as exc:  # noqa: BLE001 (the engine's panics are no Exception)
        is_full = getattr(exc, "errno", None) == errno.ENOSPC
        channel.send(failed=str(exc), reason="disk_full" if is_full else "unknown_model")
        os._exit(1)
    while True:
        request = channel.requests.get()
        try:
            for frame in generate(runner, request["body"]):
                channel.send(number=request["number"], frame=frame)
                if not channel.requests.empty():
                    break
        except (ValueError, TypeError) as exc:
            error = {"message": str(exc), "code": 400}
            channel.send(number=request["number"], frame={"error": error})


if __name__ == "__main__":
    main()
