"""A task's tests as a check: their verdict is the reward that they write, however they exit."""

import json
import statistics

from batchrun.core import jsontext
from batchrun.core.errors import JobFailed
from batchrun.core.job import Task
from batchrun.core.result import Reason
from batchrun.environment import task_files

_NOT_THE_TESTS = "written again"
_READING = """
for file in /logs/verifier/reward.{txt,json}; do
    [[ -f $file ]] && printf %s "$(<$file)" >"$score"
done
"""
# A process of the job's that keeps writing one shows itself once the reward is gone.
_WATCHING = f"""
rm -f /logs/verifier/reward.{{txt,json}}; read -t 0.3 <> <(:)
for file in /logs/verifier/reward.{{txt,json}}; do
    [[ -e $file ]] && echo {_NOT_THE_TESTS} >"$score"
done
"""


def command_for(script: str, task: Task, has_processes: bool) -> str:
    opening = "score=$BATCHRUN_SCORE; unset BATCHRUN_SCORE BATCHRUN_ROW\n"
    opening += "rm -rf /logs/verifier && mkdir -p /logs/verifier || exit\n"
    tests = task_files.running(script, task.test_variables) + " </dev/null"
    return opening + tests + _READING + _WATCHING * has_processes + "exit 0"


def read(written: str | None, last_words: str) -> float:
    """A number, or of an object its `reward`, or else the mean of its values."""
    if written == _NOT_THE_TESTS:
        raise JobFailed(Reason.CHECK_ERROR, "A process of the job's keeps writing the reward.")
    if not written:
        said = last_words or "(no output)"
        message = f"The tests wrote no reward to /logs/verifier. They ended: {said}"
        raise JobFailed(Reason.CHECK_ERROR, jsontext.repair_text(message))
    try:
        given = json.loads(written) if written.startswith("{") else {"reward": float(written)}
        reward = float(given["reward"] if "reward" in given else statistics.mean(given.values()))
        if 0 <= reward <= 1:
            return reward
    except (ValueError, TypeError, RecursionError, OverflowError):
        pass
    said = jsontext.shorten(written, 100)
    raise JobFailed(Reason.CHECK_ERROR, f"The reward {said!r} is no number from 0 to 1.")
