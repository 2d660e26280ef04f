"""An MCP server over stdio that misbehaves on request. It needs no SDK, so it starts at once.

Its arguments are words: `serial` takes one call at a time, `stubborn` outlives its input,
`mute` never answers, `old` dies at `server/discover`, and `more` has one more tool.
Each start adds a line to $STARTS.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time

PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)
TREE = {
    "type": "object",
    "properties": {"root": {"$ref": "#/$defs/Node"}, "$ref": {"type": "string"}},
    "$defs": {"Node": {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}},
    "anyOf": [{"required": ["root"]}],
}
PAIR = {
    "type": "array",
    "items": [{"type": "number"}, {"type": "string"}],
    "additionalItems": False,
}
GIFT = {"pair": PAIR, "maybe": {"type": ["string", "null"]}, "text": {"type": "string"}}
SCHEMAS = {"tree": TREE, "a_b": {"type": "object", "properties": GIFT}}
NAMES = [
    "give",
    "draw",
    "pid",
    "env",
    "shell",
    "nap",
    "die",
    "refuse",
    "a.b",
    "a_b",
    "long" * 20,
    "tree",
]
writing = threading.Lock()


def text(value):
    return {"content": [{"type": "text", "text": str(value)}]}


def call(name, arguments):
    match name:
        case "give":
            return arguments
        case "a_b" if arguments:
            return text(json.dumps(arguments))
        case "draw":
            return {"content": [{"type": "image", "mimeType": "image/png", "data": PIXEL}]}
        case "pid":
            return text(os.getpid())
        case "env":
            return text(json.dumps(dict(os.environ)))
        case "shell":
            return text(subprocess.getoutput(arguments["command"]))
        case "nap":
            if "mark" in arguments:
                open(arguments["mark"], "w").close()
            time.sleep(arguments["seconds"])
        case "die":
            print("last words", os.environ.get("TOKEN"), file=sys.stderr, flush=True)
            os._exit(3)
        case "refuse":
            raise LookupError("no such city")
    return text(name)


def result_of(method, params):
    if method == "initialize":
        return {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "lab", "version": os.environ.get("VERSION", "1")},
        }
    if method == "tools/list":
        names, first = NAMES + ["extra"] * ("more" in sys.argv), int(params.get("cursor") or 0)
        tools = [
            {"name": name, "inputSchema": SCHEMAS.get(name, {"type": "object"})}
            for name in names[first : first + 4]
        ]
        return {"tools": tools} | ({"nextCursor": str(first + 4)} if names[first + 4 :] else {})
    if method == "tools/call":
        return call(params["name"], params.get("arguments", {}))
    raise LookupError("no such method")


def answer(request):
    try:
        reply = {"result": result_of(request["method"], request.get("params") or {})}
    except LookupError as exc:
        reply = {"error": {"code": -32601, "message": str(exc)}}
    with writing:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)


def main():
    with open(os.environ.get("STARTS", os.devnull), "a") as starts:
        print(os.getpid(), file=starts)
    print("A banner that is not JSON", flush=True)
    print("noise\n" * 50_000, file=sys.stderr, flush=True)
    if "stubborn" in sys.argv:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.fork() == 0:
            time.sleep(100)
            os._exit(0)
    for line in sys.stdin:
        if "old" in sys.argv and "server/discover" in line:
            os._exit(1)
        if "id" in (request := json.loads(line)) and "mute" not in sys.argv:
            if "serial" in sys.argv:
                answer(request)
            else:
                threading.Thread(target=answer, args=(request,), daemon=True).start()
    time.sleep(100 * ("stubborn" in sys.argv))


if __name__ == "__main__":
    main()
