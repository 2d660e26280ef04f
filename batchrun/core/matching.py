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
from collections.abc import Iterator
from typing import Any

MAX_MEMORY_BYTES = 4 * 2**30
HEADER_BYTES = 8


def holds(text: str, pattern: str, answer: str) -> bool:
    # An accent looks the same as a character of its own, which is how macOS often saves it.
    text, pattern, answer = (unicodedata.normalize("NFC", part) for part in (text, pattern, answer))
    return text in answer and re.search(pattern, answer) is not None


def last_match(pattern: str, answer: str) -> str | None:
    """The last match that is not empty, or the first of its groups that took part."""
    last = None
    for found in re.finditer(pattern, answer):
        last = next((group for group in found.groups() if group is not None), found[0]) or last
    return last


def first_miss(schema: bytes, data: Any) -> tuple[str, str] | None:
    """Where *data* misses the schema, and how."""
    from jsonschema.exceptions import best_match

    error = best_match(_validator(schema).iter_errors(data))
    return error and (error.json_path[:2000], error.message[:2000])


@functools.lru_cache(maxsize=64)
def _validator(text: bytes) -> Any:
    import json

    from jsonschema.validators import Draft202012Validator, extend, validator_for
    from referencing import Registry

    schema = json.loads(text)
    draft = validator_for(schema, default=Draft202012Validator)
    exact = extend(draft, {"multipleOf": _multiple_of})  # type: ignore[no-untyped-call]
    schema.pop("$schema", None)  # or a $ref to the root would go back to the plain validator
    # An empty registry is what keeps a remote $ref from being fetched.
    return exact(schema, registry=Registry())


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[Exception]:
    """In decimals, as the numbers were written. In binary, 8.29 is no multiple of 0.01."""
    from fractions import Fraction

    from jsonschema import ValidationError

    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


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
