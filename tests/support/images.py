"""Tiny images, made of this machine's own programs, and a registry to serve them."""

import contextlib
import functools
import gzip
import hashlib
import io
import json
import re
import shutil
import subprocess
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from batchrun.environment.images.formats import this_platform
from batchrun.environment.images.layers import zstd

HERE = {"os": "linux", "architecture": this_platform().architecture}
PACKERS = {
    "tar": bytes,
    "gzip": lambda data: gzip.compress(data, 1, mtime=0),
    "zstd": zstd.compress,
}


def link(target):
    return tarfile.SYMTYPE, target


def hard(target):
    return tarfile.LNKTYPE, target


def layer(entries):
    """From names, or pairs, to text, a program's bytes, a link, or None for a folder."""
    with tarfile.open(fileobj=(made := io.BytesIO()), mode="w") as tar:
        for name, what in entries.items() if isinstance(entries, dict) else entries:
            info, content = tarfile.TarInfo(name), b""
            if what is None:
                info.type, info.mode = tarfile.DIRTYPE, 0o555
            elif isinstance(what, tuple):
                info.type, info.linkname = what
            else:
                content, info.mode = (
                    (what.encode(), 0o444) if isinstance(what, str) else (what, 0o4755)
                )
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return made.getvalue()


@functools.cache
def system(*more):
    names = ("bash", "cat", "chown", "ln", "mkdir", "mv", "rm", *more)
    programs = [shutil.which(name) for name in names]
    needed = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=True).stdout
    files = {path[1:]: path for path in re.findall(r"(/\S+) \(0x", needed)}
    files |= {f"bin/{name}": path for name, path in zip(names, programs, strict=True)}
    return layer({name: Path(path).read_bytes() for name, path in files.items()})


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


class Store:
    """Blobs by digest, and descriptors by tag."""

    def __init__(self):
        self.blobs, self.tags = {}, {}

    def add(self, data):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.blobs[digest(data)] = data
        return {"digest": digest(data), "size": len(data)}

    def image(self, *layers, tag="v1", packer="tar", platform=HERE, **defaults):
        config = {**platform, "config": defaults, "rootfs": {"diff_ids": list(map(digest, layers))}}
        packed = [self.add(PACKERS[packer](each)) for each in layers]
        self.tags[tag] = self.add({"config": self.add(config), "layers": packed})
        return self.tags[tag] | {"platform": platform}

    def read(self, descriptor):
        return json.loads(self.blobs[descriptor["digest"]])

    def layout(self, folder="layout"):
        (blobs := Path(folder, "blobs/sha256")).mkdir(parents=True, exist_ok=True)
        for name, data in self.blobs.items():
            (blobs / name.removeprefix("sha256:")).write_bytes(data)
        key = "org.opencontainers.image.ref.name"
        tagged = [each | {"annotations": {key: tag}} for tag, each in self.tags.items()]
        Path(folder, "index.json").write_text(json.dumps({"manifests": tagged}))
        Path(folder, "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
        return f"oci:{folder}:v1"

    def archive(self, path="saved.tar", packer="tar"):
        manifest = self.read(self.tags["v1"])
        names = [each["digest"] for each in manifest["layers"]]
        listed = [{"Config": manifest["config"]["digest"], "Layers": names}]
        Path(path).write_bytes(
            PACKERS[packer](layer(self.blobs | {"manifest.json": json.dumps(listed)}))
        )
        return path


def tiny(*layers, **defaults):
    """A layout with bash, and then *layers*."""
    (store := Store()).image(system(), *map(layer, layers), **defaults)
    return store.layout()


@contextlib.contextmanager
def registry(store, blobs_at=None, realm_at=None, is_open=False):
    """Unless it *is_open*, it asks for a token. It may send the client to other hosts."""

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

        def do_GET(self):
            http.seen.append((self.path, self.headers["authorization"]))
            last = self.path.rpartition("/")[2]
            if last == http.held:
                http.release.wait(60)
            status, headers = 200, {}
            body = store.blobs.get(store.tags.get(last, {}).get("digest", last), b"")
            if self.path.startswith("/token"):
                body = b'{"token": "anonymous"}'
            elif not is_open and self.headers["authorization"] != "Bearer anonymous":
                challenge = f'Bearer realm="http://{realm_at or http.host}/token",service="s"'
                status, headers = 401, {"www-authenticate": challenge}
            elif blobs_at and "/blobs/" in self.path:
                status, headers = 307, {"location": f"http://{blobs_at}{self.path}"}
            elif not body:
                status = 404
            status = http.failures.pop() if http.failures else status
            body = body if status == 200 else b""
            headers |= {"content-length": len(body), "connection": "close"}
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            with contextlib.suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.seen, http.host = [], f"127.0.0.1:{http.server_address[1]}"
        http.failures = []
        http.held, http.release = None, threading.Event()  # a blob that has to wait
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield http
        finally:
            http.shutdown()
