"""Matching an answer against a pattern or a schema, which can take for ever.

Run as a program, this is the process that does it for a `Matcher`. It imports nothing of batchrun,
so that it starts quickly.
"""

import functools
import marshal
import re
import resource
import signal
import sys
import unicodedata
from typing import Any

MAX_MEMORY_BYTES = 4 * 2**30
HEADER_BYTES = 8


def holds(text: str, pattern: str, answer: str) -> bool:
    # An accent looks the same as a character of its own, which is how macOS often saves it.
    text, pattern, answer = (unicodedata.normalize("NFC", part) for part in (text, pattern, answer))
    return text in answer and re.search(pattern, answer) is not None


def first_miss(schema: bytes, data: Any) -> tuple[str, str] | None:
    """Where *data* misses the schema, and how."""
    from jsonschema.exceptions import best_match

    error = best_match(_validator(schema).iter_errors(data))
    return error and (error.json_path[:2000], error.message[:2000])


@functools.lru_cache(maxsize=64)
def _validator(text: bytes) -> Any:
    import json

    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    schema = json.loads(text)
    # An empty registry is what keeps a remote $ref from being fetched.
    return validator_for(schema, default=Draft202012Validator)(schema, registry=Registry())


def framed(message: Any) -> bytes:
    body = marshal.dumps(message)
    return len(body).to_bytes(HEADER_BYTES) + body


def _serve() -> None:
    sys.path[:] = sys.argv[1:]
    # The timer counts CPU time, so a busy machine changes no verdict. Its signal ends the process
    # whatever it is doing, also when the runner is gone.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    # A stop is the runner's to make, even if its signal is sent to every process.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_DATA)[0] < 0:
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    while size := int.from_bytes(sys.stdin.buffer.read(HEADER_BYTES)):
        name, arguments, limit_s = marshal.loads(sys.stdin.buffer.read(size))
        if name == "first_miss":
            _validator(arguments[0])  # its imports are not the answer's time
        signal.setitimer(signal.ITIMER_PROF, limit_s)
        try:
            reply = framed((globals()[name](*arguments), None))
        except Exception as exc:  # noqa: BLE001
            reply = framed((None, f"{type(exc).__name__}: {exc}"[:300]))
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(reply)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
