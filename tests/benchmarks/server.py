"""A chat completions server that costs little: `server.py [CAPACITY [RETRY_AFTER | queue]]`.

Past its capacity it refuses a request, or with `queue` keeps it waiting.
A prompt is a kind of work and a token. The last reply repeats the token from the prompt or from
the last tool result, so a right answer shows that the work was done.
"""

import asyncio
import collections
import sys
import time

import msgspec
import uvloop

DELAY_S = {"wide": 0.5, "paced": 0.2, "counted": 0.02}
USAGE = {"prompt_tokens": 20, "completion_tokens": 5, "total_tokens": 25}
ENVELOPE = {"id": "r", "created": 1, "model": "m"}
encode = msgspec.json.encode


def text_of(message):
    content = message["content"]
    return content if isinstance(content, str) else content[0]["text"]


def next_message(messages):
    kind, token = text_of(next(m for m in messages if m["role"] == "user")).split()
    results = [text_of(message) for message in messages if message["role"] == "tool"]
    if kind == "long":  # which never ends
        return kind, calling(len(results), "write_file", {"path": "a", "content": token * 200})
    plan = {
        "files": [("write_file", {"path": "a", "content": token}), ("read_file", {"path": "a"})],
        "edit": [("bash", {"command": f"echo {token} | tee -a d7/f700.py new"})],
        "shell": [("bash", {"command": f"echo {token}"})],
        "shells": [("bash", {"command": f"echo {token}"})] * 10,
    }.get(kind, [])
    if len(results) == len(plan):
        return kind, {"content": f"done {results[-1].split()[0] if results else token}"}
    return kind, calling(len(results), *plan[len(results)])


def calling(number, name, arguments):
    function = {"name": name, "arguments": encode(arguments).decode()}
    made = {"index": 0, "id": f"c{number}", "type": "function", "function": function}
    return {"content": None, "tool_calls": [made]}


def reply(message, is_streamed):
    message = {"role": "assistant", **message}
    end = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    if not is_streamed:
        choices = [{**end, "message": message}]
        return http(
            encode({**ENVELOPE, "object": "chat.completion", "choices": choices, "usage": USAGE})
        )
    deltas = [{"content": letter} for letter in message["content"] or ""] or [message]
    frames = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    frames += [{"choices": [{**end, "delta": {}}]}, {"choices": [], "usage": USAGE}]
    body = b"".join(b"data: %s\n\n" % encode(ENVELOPE | frame) for frame in frames)
    return http(body + b"data: [DONE]\n\n", kind=b"text/event-stream")


def http(body, status=b"200 OK", kind=b"application/json", extra=b""):
    head = b"HTTP/1.1 %s\r\ncontent-type: %s\r\ncontent-length: %d\r\n" % (status, kind, len(body))
    return head + extra + b"\r\n" + body


class Load:
    capacity = int(sys.argv[1]) if sys.argv[1:] else sys.maxsize
    retry_after = f"retry-after: {sys.argv[2]}\r\n".encode() if sys.argv[2:] else b""
    queue = collections.deque() if sys.argv[2:] == ["queue"] else None
    in_flight = refused = 0
    asked = collections.Counter()  # noqa: RUF012
    first = last = busy_s = 0.0


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.buffer = transport, b""

    def data_received(self, data):
        self.buffer += data
        head, found, body = self.buffer.partition(b"\r\n\r\n")
        length = int(head.lower().partition(b"content-length:")[2].partition(b"\r")[0] or 0)
        if not found or len(body) < length:
            return
        self.buffer = b""
        if head.startswith(b"GET"):
            figures = {"refused": Load.refused, "busy_s": Load.busy_s, "cpu_s": time.process_time()}
            figures |= {"span_s": Load.last - Load.first, "asked": Load.asked}
            self.transport.write(http(encode(figures)))
            return
        request = msgspec.json.decode(body)
        kind, message = next_message(request["messages"])
        if kind == "counted":
            Load.asked[message["content"].removeprefix("done ")] += 1
        self.begin(kind, reply(message, request.get("stream")))

    def begin(self, kind, answer):
        if Load.in_flight >= Load.capacity and Load.queue is not None:
            Load.queue.append((self, kind, answer))
        elif Load.in_flight >= Load.capacity:
            Load.refused += 1
            self.transport.write(http(b"{}", b"429 Too Many Requests", extra=Load.retry_after))
        elif kind in DELAY_S:
            Load.in_flight += 1
            Load.first = Load.first or time.monotonic()
            asyncio.get_running_loop().call_later(
                DELAY_S[kind], self.finish, answer, time.monotonic()
            )
        else:
            self.transport.write(answer)

    def finish(self, answer, began):
        Load.in_flight -= 1
        Load.last = time.monotonic()
        Load.busy_s += Load.last - began
        if not self.transport.is_closing():
            self.transport.write(answer)
        if Load.queue:
            Connection.begin(*Load.queue.popleft())


async def serve():
    listener = await asyncio.get_running_loop().create_server(
        Connection, "127.0.0.1", 0, backlog=4096
    )
    print(listener.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # until the benchmark ends, or dies


if __name__ == "__main__":
    uvloop.run(serve())
