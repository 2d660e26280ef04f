import os
import socket
import subprocess
import tarfile
from pathlib import Path

import pytest

from batchrun.core.errors import UsageError
from tests.support.images import HERE, Store, layer, link, registry, system, tiny

FOREIGN = {"os": "linux", "architecture": "s390x"}


@pytest.fixture
def store():
    (made := Store()).image(system(), layer({"mark": "found"}))
    return made


@pytest.fixture
def refused(inside, server):
    def refuse(image, cause, **settings):
        with pytest.raises(UsageError, match=cause):
            inside(image, "true", settings)
        assert not server.requests

    return refuse


def test_one_image_is_the_same_work_from_any_source(inside, store, server):
    assert "found" in inside(store.layout(), "cat /mark")["output"]
    asked = len(server.requests)
    store.image(system(), layer({"mark": "found"}), packer="zstd")
    with registry(store) as http:
        for image in (store.archive(), store.layout("other"), "other", f"{http.host}/a/b:v1"):
            assert "found" in inside(image, "cat /mark", {"allow_host": http.host})["output"]
    assert len(server.requests) == asked
    assert "changed" in inside(tiny({"mark": "changed"}), "cat /mark")["output"]


@pytest.mark.parametrize("packer", ["tar", "gzip"])
def test_an_archive(inside, store, packer):
    assert "found" in inside(store.archive(packer=packer), "cat /mark")["output"]


def test_a_folder_is_taken_without_secrets_or_what_its_links_lead_to(inside):
    Path("canary").write_text("alive")
    Path("root").mkdir()
    subprocess.run(["tar", "-x", "-C", "root", "-f", "-"], input=system(), check=True)
    Path("root/.env").write_text("KEY=alive")
    Path("root/link").symlink_to(Path("canary").absolute())
    for mark in ("first", "second"):
        Path("root/mark").write_text(mark)
        output = inside("root", "cat /mark /.env /link")["output"]
        assert (mark in output, "alive" in output) == (True, False)


def test_the_platform_is_chosen_from_an_index(inside, refused):
    store = Store()
    platforms = {"foreign": FOREIGN, "special": HERE | {"variant": "v9"}, "plain": HERE}
    images = [store.image(system(), layer({"mark": k}), platform=v) for k, v in platforms.items()]
    for tagged in (images[0], store.add({"manifests": images[:1]})):
        store.tags["v1"] = {key: tagged[key] for key in ("digest", "size")}
        refused(store.layout(), "built for .*linux/s390x")
    store.tags["v1"] = store.add({"manifests": images})
    assert "plain" in inside(store.layout(), "cat /mark")["output"]


def test_a_bad_name_is_refused(refused, store, tmp_path):
    store.image(system(), tag="v2")
    store.layout()
    Path("junk.tar").write_text("junk")
    os.mkfifo("pipe")
    refused("oci:layout:v3", r"its tags are \['v1', 'v2'\]")
    refused("oci:layout", "Name one")
    refused("oci:nothing:v1", "no such folder")
    refused("python:3.12", "needs the host registry-1.docker.io")
    refused("junk.tar", "docker save")
    refused("pipe", "neither a file nor a folder")
    refused("oci:layout:v1", "--max-cache-size", max_cache_size="1MB")
    refused("oci:layout:v1", "--untrusted", untrusted=True)
    refused(store.layout(tmp_path / "away"), "--allow-read")
    store.tags["v1"]["digest"] = "sha256:../../../junk.tar"
    refused(store.layout(), "not a sha256")


def test_a_layer_that_is_not_the_named_one_fails_the_job(inside, store, server):
    manifest = store.read(store.tags["v1"])
    store.blobs[manifest["layers"][1]["digest"]] = layer({"mark": "false"})
    for image in (store.layout(), store.archive()):
        row = inside(image, image)
        assert (row["reason"], "does not match" in row["error"]) == ("invalid_job", True)
    assert not server.requests


def test_a_registry_gives_a_token_that_no_other_host_sees(inside, store):
    with registry(store, is_open=True) as blobs, registry(store, blobs_at=blobs.host) as http:
        name = f"{http.host}/a/b@{store.tags['v1']['digest']}"
        assert (
            "found" in inside(name, "cat /mark", {"allow_host": [http.host, blobs.host]})["output"]
        )
    assert ("/token?scope=repository%3Aa%2Fb%3Apull&service=s", None) in http.seen
    assert {token for _, token in blobs.seen} == {None}


@pytest.mark.parametrize("way", ["blobs_at", "realm_at"])
def test_only_allowed_hosts_are_asked(refused, store, way):
    with registry(store, is_open=True) as other, registry(store, **{way: other.host}) as http:
        refused(f"{http.host}/a:v1", f"Pass --allow-host {http.host}", allow_network=True)
        assert not http.seen
        refused(f"{http.host}/a:v1", f"Pass --allow-host {other.host}", allow_host=http.host)
    assert not other.seen


def test_a_wildcard_does_not_lead_to_this_machine(refused, store, monkeypatch):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda _, *more, **options: resolve("127.0.0.1", *more, **options)
    )
    for name in ("https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with registry(store) as http:
        port = http.server_address[1]
        refused(f"r.test:{port}/a:v1", "local address", allow_host=f"*.test:{port}")


def test_a_registry_at_fault_is_named(refused, store):
    with registry(store) as http:
        refused(f"{http.host}/a:v2", "answered 404", allow_host=http.host)
        store.blobs[wanted := store.tags["v1"]["digest"]] += b" "
        refused(f"{http.host}/a@{wanted}", "does not match", allow_host=http.host)
        store.blobs[store.read(store.tags["v1"])["config"]["digest"]] += b" "
        refused(f"{http.host}/a:v1", "more than it should", allow_host=http.host)


def test_bash_is_found_or_asked_for(inside, server):
    store = Store()
    for entries, cause in ({".wh.bin": ""}, "no bash"), ({"bin/bash": b"junk"}, "does not start"):
        store.image(system(), layer(entries))
        row = inside(store.layout(), "true")
        assert (row["reason"], cause in row["error"], server.requests) == ("invalid_job", True, [])
    moved = {"opt/bash": (tarfile.LNKTYPE, "bin/bash"), "bin/bash": link("nothing")}
    assert "works" in inside(tiny(moved, Env=["PATH=/opt"]), "echo works")["output"]
