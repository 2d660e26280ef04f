import shlex
import sys
from pathlib import Path

from tests.support.server import steps
from tests.support.wire import Say, call

# The name that is too long is so only once its bytes have been replaced.
WRITE = r"""
import os
for number, name in enumerate([b"a\xff.txt", b"a\xfe.txt", b"\xff" * 200, b"plain.txt"]):
    open(name, "w").write(str(number))
for _ in range(14):
    os.mkdir("d" * 250)
    os.chdir("d" * 250)
open("deep.txt", "w").write("4")
"""


def test_files_whose_names_cannot_be_stored_are_all_kept_with_a_warning(server, run):
    command = shlex.join([sys.executable, "-c", WRITE])
    server.script = steps(call("bash", command=command), Say("done"))
    job = {"prompt": "go", "tools": ["bash"], "outputs": "*"}
    done = run([job], sandbox="none")
    (row,) = done.results()
    assert row["status"] == "ok"
    kept = {Path(done.path, path).read_text(): Path(path).name for path in row["artifacts"]}
    assert sorted(kept) == ["0", "1", "2", "3", "4"]
    assert (Path(kept["0"]).suffix, kept["3"]) == (".txt", "plain.txt")
    assert sum("renamed" in warning for warning in row["warnings"]) == 1
