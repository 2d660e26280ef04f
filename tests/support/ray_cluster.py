"""A two-node Ray cluster on this machine. It needs a network that has only loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.helpers import wait_until

ADDRESS = "127.0.0.1:6379"
VARIABLES = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_TOKEN": os.urandom(32).hex()}


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


@contextlib.contextmanager
def two_nodes(port=6379):
    """Yields each node's process, by name. A node's tools see that name in the variable NODE."""
    assert is_isolated(), "Ray would look for outside addresses"
    # Under /tmp, since the paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as top, contextlib.ExitStack() as stack:
        roles = {
            "head": [
                "--head",
                f"--port={port}",
                "--include-dashboard=false",
                f"--temp-dir={top}/ray",
            ],
            "second": [f"--address=127.0.0.1:{port}"],
        }
        nodes = {}
        for name, role in roles.items():
            (home := Path(top, name)).mkdir()
            log = home / "log"
            command = [Path(sys.executable).with_name("ray"), "start", *role, "--block"]
            command += ["--num-cpus=2", "--object-store-memory=200000000"]
            environ = os.environ | VARIABLES | {"NODE": name, "TMPDIR": str(home)}
            with log.open("w") as file:
                node = nodes[name] = subprocess.Popen(
                    command, env=environ, cwd=home, stdout=file, stderr=file, process_group=0
                )
            stack.callback(node.wait, 60)
            stack.callback(node.terminate)
            wait_until(lambda n=node, f=log: n.poll() is not None or "block" in f.read_text(), 120)
            assert node.poll() is None, log.read_text()
        yield nodes
