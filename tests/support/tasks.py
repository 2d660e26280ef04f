"""Task folders in Harbor's format."""

from pathlib import Path

TEST = "[[ $(</app/answer) = 42 ]] && r=1 || r=0; echo $r > /logs/verifier/reward.txt"
USUAL = {
    "task.toml": '[metadata]\ndifficulty = "easy"\ncheck = "a field of no job"\n',
    "instruction.md": "echo 42 > answer",
    "environment/Dockerfile": "FROM ubuntu:24.04\nWORKDIR /app\n",
    "solution/solve.sh": "#!/bin/bash\necho 42 > answer",
    "tests/test.sh": f"#!/bin/bash\n{TEST}",
}


def task(name, **changes):
    files = USUAL | {
        next((n for n in USUAL if key in n), key): text for key, text in changes.items()
    }
    for path, text in files.items():
        Path("tasks", name, path).parent.mkdir(parents=True, exist_ok=True)
        Path("tasks", name, path).write_text(text)
