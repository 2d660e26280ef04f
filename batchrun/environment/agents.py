"""The coding agents that --agent names: how each is run, and where this machine has it."""

import os
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

from batchrun import keys
from batchrun.core.errors import UsageError
from batchrun_sandbox.policy import SYSTEM_FOLDERS, python_folders

_ANY = ("chat", "responses", "anthropic")
_SYSTEM = (*SYSTEM_FOLDERS, "/usr/local", "/usr/local/bin", "/usr/bin")


class Agent(NamedTuple):
    program: str
    protocols: tuple[str, ...]
    install: str
    # In bash, given $program and $protocol. It turns off telemetry, updates, and the agent's own
    # sandbox and questions.
    command: str


AGENTS = {
    "claude-code": Agent(
        "claude",
        ("anthropic",),
        "npm install -g @anthropic-ai/claude-code",
        """
export IS_SANDBOX=1 CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 DISABLE_AUTOUPDATER=1
export CLAUDE_CONFIG_DIR=~/.claude DISABLE_TELEMETRY=1 DISABLE_ERROR_REPORTING=1
export API_TIMEOUT_MS=86400000
"$program" --print --model "$BATCHRUN_MODEL" --dangerously-skip-permissions \\
    --no-session-persistence --disallowed-tools WebSearch
""",
    ),
    "codex": Agent(
        "codex",
        ("responses",),
        "npm install -g @openai/codex",
        """
export CODEX_HOME=~/.codex TMPDIR=~/tmp
mkdir -p "$CODEX_HOME" "$TMPDIR" && echo "
model_provider = 'batchrun'
check_for_update_on_startup = false
web_search = 'disabled'
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = 'none'
features = {plugins = false, apps = false}
[model_providers.batchrun]
name = 'batchrun'
base_url = '$OPENAI_BASE_URL'
env_key = 'OPENAI_API_KEY'
stream_idle_timeout_ms = 86400000
" >"$CODEX_HOME/config.toml"
"$program" exec --model "$BATCHRUN_MODEL" --dangerously-bypass-approvals-and-sandbox \\
    --skip-git-repo-check --ephemeral --color never -
""",
    ),
    "opencode": Agent(
        "opencode",
        _ANY,
        "npm install -g opencode-ai",
        """
case $protocol in
    chat) sdk=openai-compatible ;; responses) sdk=openai ;; anthropic) sdk=anthropic ;;
esac
export OPENCODE_DISABLE_{AUTOUPDATE,MODELS_FETCH,DEFAULT_PLUGINS,LSP_DOWNLOAD,SHARE}=true
export OPENCODE_CONFIG_CONTENT='{"permission": "allow", "snapshot": false, "provider": {"batchrun":
    {"npm": "@ai-sdk/'$sdk'", "models": {"{env:BATCHRUN_MODEL}": {}}, "options":
    {"baseURL": "{env:OPENAI_BASE_URL}", "apiKey": "{env:OPENAI_API_KEY}", "timeout": false}}}}'
"$program" run --pure --title job --model "batchrun/$BATCHRUN_MODEL"
""",
    ),
    "mini-swe-agent": Agent(
        "mini",
        _ANY,
        "uv tool install --managed-python mini-swe-agent",
        """
case $protocol in
    chat) way=openai ;; responses) way=openai/responses ;; anthropic) way=anthropic ;;
esac
export MSWEA_CONFIGURED=1 MSWEA_COST_TRACKING=ignore_errors LITELLM_LOCAL_MODEL_COST_MAP=True
"$program" --agent-class default --model "$way/$BATCHRUN_MODEL" --task="$(</dev/stdin)" \\
    --cost-limit 0 --output ~/run.json >&2 &&
"${program%/*}/python" -I -c 'import json, sys
info = json.load(sys.stdin)["info"]
print(info["submission"] or info["exit_status"])
sys.exit(info["exit_status"] != "Submitted")' <~/run.json
""",
    ),
}


class Installed(NamedTuple):
    name: str
    program: str
    folders: tuple[str, ...]  # all that the sandbox is shown of it, or the one file
    fits_images: bool  # it needs nothing of this machine's system folders but the C library
    version: str  # changes with an upgrade

    def command(self, protocol: str) -> str:
        known = f"program={shlex.quote(self.program)} protocol={protocol}"
        return known + AGENTS[self.name].command


def find(name: str, search_path: str) -> Installed:
    """Raises UsageError."""
    agent = AGENTS[name]
    places = ":".join(filter(os.path.isabs, search_path.split(":")))
    if not (found := shutil.which(agent.program, path=places)):
        raise UsageError(f"--agent {name}: {agent.program} is not on PATH. Run `{agent.install}`.")
    program = Path(found).resolve()
    if program.suffix == ".js":  # which only starts the real one, and an image may have no Node
        package = program.parents[1]
        nested = f"*/{agent.program}-*/vendor/*/*/{agent.program}"
        beside = (*package.glob(f"node_modules/{nested}"), *package.parents[1].glob(nested))
        program = next(iter(beside), program)
    home = program.parents[1]
    if (home / "pyvenv.cfg").is_file():
        folders = python_folders(home)
        packages = sorted(each.name for each in home.glob("lib/*/site-packages/*.dist-info"))
        own = tuple(each for each in folders if os.path.dirname(each) not in _SYSTEM)
        return Installed(name, str(program), own, len(own) == len(folders), keys.of_value(packages))
    with program.open("rb") as file:
        if file.read(2) == b"#!":
            raise UsageError(
                f"--agent {name}: {program} is a script that needs more of this machine. "
                f"Run `{agent.install}`, or use --agent-command."
            )
    whole = home if home.parent.name == "vendor" else program
    return Installed(name, str(program), (str(whole),), True, str(program.stat().st_size))
