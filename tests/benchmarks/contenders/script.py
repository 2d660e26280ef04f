"""What people write themselves: `script.py floor|sdk JOBS RESULTS URL CONCURRENCY`."""

import asyncio
import json
import sys
import tempfile
from pathlib import Path

CLIENT, JOBS, RESULTS, URL, CONCURRENCY = sys.argv[1:]
ARGUMENTS = {"write_file": ["path", "content"], "read_file": ["path"], "bash": ["command"]}


def describe(name):
    properties = {argument: {"type": "string"} for argument in ARGUMENTS[name]}
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


async def run_tool(folder, name, arguments):
    if name == "write_file":
        return str(Path(folder, arguments["path"]).write_text(arguments["content"]))
    if name == "read_file":
        return Path(folder, arguments["path"]).read_text()
    process = await asyncio.create_subprocess_exec(
        "bash", "-c", arguments["command"], cwd=folder, stdout=asyncio.subprocess.PIPE
    )
    return (await process.communicate())[0].decode()


async def run_job(job, ask):
    messages = [{"role": "user", "content": job["prompt"]}]
    if not job["tools"]:
        return (await ask(model="m", messages=messages))["content"]
    with tempfile.TemporaryDirectory() as folder:
        while True:
            message = await ask(
                model="m", messages=messages, tools=list(map(describe, job["tools"]))
            )
            if not message.get("tool_calls"):
                return message["content"]
            messages.append(message)
            for call in message["tool_calls"]:
                name, arguments = call["function"]["name"], call["function"]["arguments"]
                output = await run_tool(folder, name, json.loads(arguments))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})


def connect():
    if CLIENT == "sdk":
        from openai import AsyncOpenAI, DefaultAioHttpClient

        client = AsyncOpenAI(base_url=URL, api_key="none", http_client=DefaultAioHttpClient())

        async def ask(**body):
            completion = await client.chat.completions.create(**body)
            return completion.choices[0].message.model_dump(exclude_none=True)
    else:
        import aiohttp

        client = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

        async def ask(**body):
            async with client.post(f"{URL}/chat/completions", json=body) as response:
                return (await response.json())["choices"][0]["message"]

    return client, ask


async def main():
    client, ask = connect()

    async def work(jobs, results):
        for job in map(json.loads, jobs):
            print(json.dumps({"id": job["id"], "output": await run_job(job, ask)}), file=results)

    async with client:
        with open(JOBS) as jobs, open(RESULTS, "w") as results:
            await asyncio.gather(*(work(jobs, results) for _ in range(int(CONCURRENCY))))


asyncio.run(main())
