"""What an answer or a score was made with, other than its job. It is stored with each.

A resume keeps an answer whatever this says. --reuse takes one only if it is the same today.
"""

import functools
import hashlib
from collections.abc import Mapping

from msgspec.structs import asdict

from batchrun import keys
from batchrun.agent.mcp.tools import McpTool
from batchrun.core import jsontext, modelname
from batchrun.core.job import Job
from batchrun.core.own_code import code_of, made_of
from batchrun.core.tool import Tool
from batchrun.environment.host import command_variables
from batchrun.llm.servers import Servers
from batchrun.settings.sources import Config
from batchrun.store.records import Answer, Score


class Provenance:
    def __init__(
        self, config: Config, servers: Servers, tools: Mapping[str, Tool], venv_digest: str
    ) -> None:
        self._settings = settings = config.settings
        self._of_tools = {name: _of_tool(name, tool) for name, tool in tools.items()}
        self.agent_versions: dict[str, str] = {}
        variables = command_variables(settings, config.environ)
        self._of_commands = {
            "grants": keys.of_grants(asdict(settings)),
            "env": str(_slow_digest(ascii(sorted(variables.items()))) if variables else None),
            "venv": venv_digest,
        }
        self._addresses = {
            model: {_place(replica.endpoint.address) for replica in server.replicas.all}
            for model, server in servers.by_model.items()
        }

    def of_answer(self, job: Job) -> dict[str, str]:
        query, made_with = job.query, dict[str, str]()
        for name in query.tools:
            made_with |= self._of_tools.get(name, {})
        if "bash" in query.tools or query.agent_command or job.environment.setup_command:
            made_with |= self._of_commands
        if query.agent in self.agent_versions:
            made_with["agent"] = self.agent_versions[query.agent]
        if query.schema is not None and not (query.agent_command or query.batch_line):
            made_with["schema"] = keys.of_order(query.schema)
        return made_with

    def endpoint_of(self, job: Job) -> str | None:
        """An endpoint that the user has named is the same one wherever it moves."""
        name = modelname.endpoint_of(job.query.model)
        return name if name in (self._settings.endpoints or ()) else None

    def is_same_server(self, job: Job, answer: Answer) -> bool:
        """Two checkpoints may be served under one name."""
        if answer.address is None or _place(answer.address) in self._addresses[job.query.model]:
            return True
        return answer.endpoint is not None and answer.endpoint == self.endpoint_of(job)

    def is_made_alike(self, job: Job, answer: Answer) -> bool:
        """What an earlier release did not record counts as the same."""
        then = answer.made_with
        return all(then.get(name, now) == now for name, now in self.of_answer(job).items())

    def of_score(self, job: Job) -> str | None:
        """When this changes, the answer is scored again if that costs nothing."""
        if not (job.rules.check or job.rules.scorers):
            return None
        job_id = job.id if job.rules.read_the_row else None
        return keys.of_value([job_id, self._of_commands if job.rules.check else None])

    def check_limits(self, job: Job) -> list[float]:
        settings = self._settings
        sizes = settings.max_memory, settings.max_file_size, settings.max_workspace_size
        return [job.check_time_s, settings.max_processes, *sizes]

    def check_keys(self, job: Job) -> tuple[str, str]:
        """Of the check's verdict in a trace: if it met a limit, and if it did not."""
        key = keys.check_key(job)
        return keys.of_value([key, self.check_limits(job)]), key

    def has_raised_limits(self, job: Job, score: Score) -> bool:
        pairs = zip(score.limits, self.check_limits(job), strict=False) if score.limits else ()
        return any(now > then for then, now in pairs)

    def is_void(self, job: Job, score: Score) -> bool:
        """Whether a score under the job's rules must be made again, at any cost."""
        has_other_scripts = score.scripts not in (None, job.rules.check_scripts)
        return has_other_scripts or self.has_raised_limits(job, score)


def _of_tool(name: str, tool: Tool) -> dict[str, str]:
    spec = jsontext.encode(tool.spec)
    if isinstance(tool, McpTool):
        return {f"tool {name}": keys.of_bytes(spec + tool.origin)}
    return {
        f"tool {name}": keys.of_bytes(spec + code_of(tool.function)),
        f"code {name}": keys.of_bytes(made_of(tool.function)),
    }


@functools.lru_cache(64)
def _place(address: str) -> str:
    return address.rpartition("://")[2].rstrip("/").removesuffix("/v1")


@functools.lru_cache(1)
def _slow_digest(text: str) -> str:
    """Slow and short, since the values may be secrets."""
    return hashlib.scrypt(text.encode(), salt=b"batchrun --env", n=2**13, r=8, p=1, dklen=6).hex()
