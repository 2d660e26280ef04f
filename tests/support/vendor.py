"""Vendors as their guides describe them: what they bill for input, and their rate limits."""

import json
import math
import threading


class PromptCache:
    """A prefix is written where a mark ends it, at 1.25 times the price, and read at 0.1."""

    def __init__(self):
        self.billed = self.uncached = 0
        self._known, self._lock = set(), threading.Lock()

    def look_up(self, request):
        """The tokens in all, those that are read, and a function to call when the reply begins."""
        body, text, ends, marks = request.body, json.dumps(request.body.get("tools")), [], []
        for message in [{"content": body.get("system", [])}, *request.messages]:
            content = (
                message.get("content") or message.get("output") or message.get("arguments", "")
            )
            for part in [{"text": content}] if isinstance(content, str) else content:
                text += part.get("text") or json.dumps(part)
                ends.append(text)
                marks += [text] * bool(part.keys() & {"cache_control", "prompt_cache_breakpoint"})
        is_implicit = "gpt" in body["model"] and "prompt_cache_options" not in body
        marks += [text] * bool(is_implicit or "cache_control" in body)
        marks = [each for each in marks if len(each) >= 4 * 1024]
        with self._lock:
            reach = max(map(len, marks), default=0)
            read = (
                max((len(e) for e in ends if e in self._known and len(e) <= reach), default=0) // 4
            )
            written, total = reach // 4 - read, len(text) // 4
            self.billed += total - 0.9 * read + 0.25 * written
            self.uncached += total
        return total, read, lambda: self._known.update(marks)


class Limit:
    """So much in each period: by a bucket that refills steadily, or by fixed windows."""

    def __init__(self, size, period_s, is_steady):
        self.size, self.period_s, self.is_steady = size, period_s, is_steady
        self.refused, self._level, self._at = 0, size, None
        self.lock = threading.Lock()

    def take(self, cost, now):
        """Whether that was allowed, what remains, and the seconds until it is full."""
        self._at = now if self._at is None else self._at
        if self.is_steady:
            refill, self._at = (now - self._at) * self.size / self.period_s, now
            self._level = min(self.size, self._level + refill)
        elif windows := (now - self._at) // self.period_s:
            self._level, self._at = self.size, self._at + windows * self.period_s
        is_allowed = cost <= self._level
        self._level -= cost * is_allowed
        self.refused += not is_allowed
        steady_s = (self.size - self._level) * self.period_s / self.size
        return (
            is_allowed,
            math.floor(self._level),
            steady_s if self.is_steady else self._at + self.period_s - now,
        )

    def headers(self, name, remaining, reset_s):
        said = {
            "limit": self.size,
            "remaining": remaining,
            "reset": f"{math.ceil(reset_s * 1000)}ms",
        }
        return {f"x-ratelimit-{part}-{name}": str(value) for part, value in said.items()}
