"""Makes listening sockets in a sandbox's network namespace, and hands them to the runner.

Whoever made the namespace may enter it, so this takes no privilege.
"""

import _socket
import fcntl
import os
import sys

from batchrun_sandbox.launcher.syscalls import call

NS_GET_USERNS = 0xB701


def main() -> None:
    """Arguments: the namespace's descriptor, then each address and its port."""
    network, line = int(sys.argv[1]), _socket.socket(fileno=0)
    try:
        call("setns", fcntl.ioctl(network, NS_GET_USERNS), 0)
        call("setns", network, 0)
        for host, port in zip(sys.argv[2::2], sys.argv[3::2], strict=True):
            try:
                listener = _socket.socket(_socket.AF_INET6 if ":" in host else _socket.AF_INET)
                listener.bind((host, int(port)))
            except OSError:
                if ":" in host:  # a machine may have no IPv6
                    continue
                raise
            listener.listen(1024)
            number = listener.fileno().to_bytes(4, sys.byteorder)
            line.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, number)])
    except OSError as exc:
        line.send(str(exc).encode())
    else:
        line.send(b"done")
    os._exit(0)
