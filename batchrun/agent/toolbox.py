"""Running a model's calls. Whatever is wrong with one goes back to the model as text."""

import inspect
import re
import time
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import msgspec

from batchrun.agent.builtin import builtin_tool, clip
from batchrun.agent.mcp.tools import McpCalls, McpTool
from batchrun.core import jsontext, own_code
from batchrun.core.errors import ToolError, ToolUnavailable, UsageError
from batchrun.core.job import BUILTIN_TOOLS, READ_ONLY_TOOLS
from batchrun.core.messages import Json, Recorder, ToolCall
from batchrun.core.pictures import Picture
from batchrun.core.tool import Function, Tool
from batchrun.environment.context import AttemptContext
from batchrun_sandbox.errors import SandboxError

EMPTY_RESULT = "(no output)"  # servers refuse an empty one
CUT_OFF: Json = {
    "output": "Error: this call was cut off when the job was stopped, and was not run again. "
    "It may have done part of its work. Background processes are gone.",
    "is_error": True,
    "is_cut_off": True,
}


def result_message(call: ToolCall, event: Json, pictures: tuple[Picture, ...]) -> Json:
    return {
        "role": "tool",
        "tool_call_id": call.id,
        "name": call.name,
        "content": event["output"],
        "is_error": event["is_error"],
        **({"pictures": pictures} if pictures else {}),
    }


class Toolbox:
    def __init__(self, context: AttemptContext, record: Recorder) -> None:
        self._context = context
        self._record = record
        self.matcher = context.host.matcher
        self._own = context.host.own_tools
        self._tools = {
            name: self._own.get(name) or builtin_tool(name) for name in context.job.query.tools
        }
        self.specs = [tool.spec for tool in self._tools.values()]
        self.warning: str | None = None  # for the row
        self._mcp = McpCalls(context)

    async def aclose(self) -> None:
        await self._mcp.aclose()

    async def run(self, call: ToolCall) -> Json:
        """Return the message that answers *call*."""
        context, result = self._context, CUT_OFF
        pictures: tuple[Picture, ...] = ()
        if (tool := self._tools.get(call.name)) and call.name not in READ_ONLY_TOOLS:
            await context.progress.begin(call, self._may_write(tool))
        started = time.monotonic()
        try:
            output, pictures = await self._call(call)
            result = {"output": output or EMPTY_RESULT, "is_error": False}
            if pictures:
                result["pictures"] = [await context.progress.keep(each) for each in pictures]
        except (ToolError, SandboxError) as exc:
            result = {"output": clip(f"Error: {exc}", context), "is_error": True}
            if isinstance(exc, ToolUnavailable):
                result["warning"] = jsontext.shorten(str(exc))
                self.warning = self.warning or result["warning"]
            elif call.name in self._own and exc.__cause__:
                lines = traceback.format_exception(exc.__cause__)
                result["traceback"] = clip("".join(lines), context)
        finally:
            event = {"id": call.id, "name": call.name, "arguments": call.arguments, **result}
            event["duration_s"] = round(time.monotonic() - started, 4)
            event["used_s"] = context.clock.used_s
            if result is not CUT_OFF and context.workspace.has_processes:
                event["has_processes"] = True
            self._record("tool", event)
        return result_message(call, result, pictures)

    def _may_write(self, tool: Tool) -> bool:
        if isinstance(tool, McpTool):
            return bool(tool.server.entry.sandbox)
        return tool.wants_context

    async def _call(self, call: ToolCall) -> tuple[str, tuple[Picture, ...]]:
        if (tool := self._tools.get(call.name)) is None:
            offer = (
                f"The tools are: {', '.join(self._tools)}." if self._tools else "There are none."
            )
            raise ToolError(f"unknown tool {call.name!r}. {offer}")
        if call.unparsed is not None:
            raise ToolError(f"the arguments are not a valid JSON object: {call.unparsed[:200]}")
        arguments = tool.check(call.arguments)
        if (schema := tool.given_schema) is not None and (
            miss := await self.matcher.first_miss(schema, arguments, jsontext.as_text(arguments))
        ):
            raise tool.refusal(miss)
        if isinstance(tool, McpTool):
            text, pictures = await self._mcp.call(tool, arguments)
            return clip(text, self._context), pictures
        run = self._call_own if call.name in self._own else self._call_builtin
        return await run(tool, arguments), ()

    async def _call_builtin(self, tool: Tool, arguments: Json) -> str:
        function: Callable[[], Any] = partial(
            tool.function, *([self._context] if tool.wants_context else []), **arguments
        )
        if inspect.iscoroutinefunction(tool.function):
            return str(await function())
        with self._context.clock.running():
            return str(await self._context.host.disk.run(function))

    async def _call_own(self, tool: Tool, arguments: Json) -> str:
        if tool.wants_context:
            arguments["workspace"] = Path(self._context.workspace.path)
        timeout_s = self._context.job.limits.tool_timeout
        with self._context.clock.running(), anyio.move_on_after(timeout_s):
            try:
                value = await own_code.call(tool.function, **arguments)
                if not isinstance(value, str | None):
                    value = jsontext.encode(value, msgspec.json.Encoder(enc_hook=str)).decode()
            except (Exception, SystemExit) as exc:
                raise ToolError(f"{type(exc).__name__}: {exc}") from exc
            return clip(value or "", self._context)
        raise ToolError(f"{tool.name} timed out after {timeout_s:g} s.")


def own_tools(files: Iterable[str], functions: Iterable[Function]) -> dict[str, Tool]:
    """The user's tools by name: the marked functions of *files*, and *functions*."""
    tools: dict[str, Tool] = {}
    loaded = [function for file in files for function in own_code.load(Path(file), "tool")]
    for function in dict.fromkeys([*loaded, *functions]):
        name = getattr(function, "__name__", repr(function))
        if name in tools or name in (*BUILTIN_TOOLS, "all", "none"):
            raise UsageError(f"The tool name {name} is taken. Rename the function.")
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
            raise UsageError(f"Rename the tool {name}: servers take 64 ASCII letters or digits.")
        try:
            tools[name] = made = Tool(function)
            if made.given_schema is not None:
                from batchrun.inputs.schemas import check_schema

                check_schema(made.given_schema)
        except (TypeError, NameError, RecursionError, AttributeError) as exc:
            raise UsageError(f"Cannot make a tool of {name}: {exc}. Use JSON-like types.") from exc
        except ValueError as exc:
            raise UsageError(f"Cannot make a tool of {name}: {exc}") from exc
    return tools
