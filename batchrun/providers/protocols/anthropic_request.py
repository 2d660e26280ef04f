"""Anthropic Messages."""

from batchrun.core.messages import Json, Reply, text_of
from batchrun.providers.request import Request, given_calls, inline_image, merged, without_unset

PATH = "/v1/messages"
HISTORY_FIELD = "messages"
VERSION = "2023-06-01"  # the later version refuses any temperature


def build(request: Request) -> Json:
    job = request.job
    system, messages = _conversation(request)
    tools = [
        {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]}
        for t in request.tools
    ]
    output: Json = {"effort": job.think} if isinstance(job.think, str) else {}
    if request.enforces_schema:
        output["format"] = {"type": "json_schema", "schema": request.conversation.schema}
    body = {
        "model": request.model,
        "max_tokens": job.limits.max_tokens,
        "system": system or None,
        "messages": messages,
        "tools": tools or None,
        # Each step of a tool loop sends the one before again. A cache write costs extra, so a
        # job of one reply goes without.
        "cache_control": {"type": "ephemeral"} if tools else None,
        "output_config": output or None,
        "temperature": job.temperature,
        "stream": request.stream,
    }
    if job.think is not None:
        body["thinking"] = {"type": "adaptive" if job.think else "disabled"}
    return merged(without_unset(body), job.params)


def _conversation(request: Request) -> tuple[str, list[Json]]:
    system: list[str] = []
    messages: list[Json] = []
    results: list[Json] = []  # of the turn before, which must share one message
    for item in request.turns():
        if isinstance(item, dict) and item["role"] == "tool":
            if not results:
                messages.append({"role": "user", "content": results})
            result = {"tool_use_id": item["tool_call_id"], "content": _content(item["content"])}
            flag = {"is_error": True} if item.get("is_error") else {}
            results.append({"type": "tool_result", **result, **flag})
            continue
        results = []
        if isinstance(item, Reply):
            messages += item.echo
        elif item["role"] in ("system", "developer"):
            system.append(text_of(item["content"]))
        elif calls := given_calls(item):
            text = text_of(item.get("content"))
            said: list[Json] = [{"type": "text", "text": text}] if text else []
            said += [
                {"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments}
                for c in calls
            ]
            messages.append({"role": "assistant", "content": said})
        else:
            messages.append({"role": item["role"], "content": _content(item["content"])})
    return "\n\n".join(system), messages


def _content(content: str | list[Json]) -> str | list[Json]:
    return content if isinstance(content, str) else list(map(_block, content))


def _block(part: Json) -> Json:
    if part["type"] != "image_url":
        return part
    url = part["image_url"]["url"]
    source = {"type": "url", "url": url}
    if image := inline_image(url):
        source = {"type": "base64", "media_type": image[0], "data": image[1]}
    return {"type": "image", "source": source}
