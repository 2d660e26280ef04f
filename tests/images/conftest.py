import shutil

import pytest

from tests.support.helpers import missing
from tests.support.repos import shell_model


@pytest.fixture
def inside(server, run):
    """Run one command as a job in an image, into `out`, and return its row."""
    if not shutil.which("bwrap"):
        missing("bwrap")
    server.script = shell_model

    def run_command(image, command, settings=None, **fields):
        job = {"id": "j", "prompt": command, "tools": "bash", "from_image": image, **fields}
        (row,) = run([job], out="out", resume=True, **(settings or {})).results()
        return row

    return run_command
