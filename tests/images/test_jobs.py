import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

import batchrun
from batchrun.core.errors import UsageError
from batchrun_sandbox import bwrap
from tests.support.helpers import cli, cli_json, column, missing, rows_of, wait_until, write_jobs
from tests.support.images import Store, digest, layer, link, registry, system, tiny
from tests.support.repos import make_repo, patch_of
from tests.support.server import steps
from tests.support.wire import Say, call


@pytest.fixture(params=["new", "old"])
def either_bubblewrap(request, monkeypatch):
    """Before 0.11 it cannot mount an overlay."""
    if request.param == "old":
        usage = bwrap._usage
        monkeypatch.setattr(bwrap, "_usage", lambda path: usage(path).replace("--overlay", ""))


def kinds():
    return sorted(column(cli_json("cache")["entries"], "kind"))


def test_commands_are_root_in_the_image_with_its_variables(inside, either_bubblewrap):
    Path("canary").write_text("alive")
    image = tiny({"etc/motd": "hello"}, Env=["A=its own", "B=its own", "HOME=/home/x"])
    command = f"""chown 5:5 /etc/motd && echo ' again' >> /etc/motd && cat /etc/motd
        echo "$UID|$A|$B|$HOME|$PWD"; cat {Path("canary").absolute()}; type python3"""
    row = inside(image, command, {"env": "B=given"}, check="[[ $(</etc/motd) = *again ]]")
    assert "hello again\n0|its own|given|/home/x|/workspace\n" in row["output"]
    assert ("alive" in row["output"], "python3: not found" in row["output"]) == (False, True)
    assert row["passed"]
    assert "again" not in inside(image, "cat /etc/motd", {"forget": "env"})["output"]
    assert (kinds(), os.listdir(os.environ["TMPDIR"])) == (["image"], [])


@pytest.mark.parametrize("work", ["/srv/app", "/tmp"])
def test_the_working_folder_is_the_workspace(inside, server, work):
    image = tiny({f"{work}/a.txt": "old", "via": link(work)}, WorkingDir="/via")
    edit = call("write_file", path=f"{work}/b.txt", content="new")
    server.script = steps(
        edit, call("bash", command="{ pwd; cat a.txt b.txt; } > c.txt"), Say("done")
    )
    assert inside(image, "go", tools="all", outputs="c.txt")["status"] == "ok"
    assert Path("out/artifacts/j/c.txt").read_text() == f"{work}\noldnew"


def test_a_setup_changes_the_root_once_for_jobs_and_checks(inside, either_bubblewrap):
    image = tiny({"gone": "", "gone2": "", "opt/old": "", "app/own": "own"}, WorkingDir="/app")
    setup = "rm -r /gone* /opt; mkdir /opt; echo $SRANDOM > /opt/new; echo home > ~/h; : > made"
    shown = "echo /gone* /opt/* *; cat /opt/new ~/h"
    fields = {"setup_command": setup, "check_from": "made"}
    fields["check"] = "test -e /opt/new -a ! -e /opt/old -a ! -e /cheat -a -e made"
    rows = [inside(image, f"{shown}; rm /opt/new; : > /cheat # {n}", **fields) for n in range(2)]
    assert "/gone* /opt/new made own\n" in rows[0]["output"]
    assert "home" in rows[0]["output"]
    assert (rows[0]["output"], rows[0]["passed"], rows[1]["passed"]) == (
        rows[1]["output"],
        True,
        True,
    )
    assert kinds() == ["image", "setup"]
    assert (
        "other" in inside(tiny({"app/other": ""}, WorkingDir="/app"), "echo *", **fields)["output"]
    )


def test_a_checkout_takes_the_place_of_the_working_folder(inside, either_bubblewrap):
    make_repo(Path("repo"), {"a.txt": "one\n"})
    image = tiny({"app/own": ""}, WorkingDir="/app")
    row = inside(image, "echo $PWD/*; echo two > a.txt; : > /other", from_repo="repo")
    assert "/app/a.txt\n" in row["output"]
    assert patch_of().read_text().endswith("-one\n+two\n")


def test_a_link_in_the_root_redirects_no_mount(inside, either_bubblewrap):
    (outside := Path("outside").absolute()).mkdir()
    # Bubblewrap has the machine's files under /oldroot while it mounts.
    away = f"/oldroot{outside}"
    image = tiny({"proc": link(f"{away}/proc"), "tmp": link(away)}, WorkingDir="/srv/app")
    command = (
        f"mv /srv /moved && ln -s {away} /srv && rm -r /etc && ln -s {outside} /etc && echo set"
    )
    row = inside(image, command, {"allow_network": True}, check="test $PWD = /srv/app")
    assert ("set" in row["output"], row["passed"], os.listdir(outside)) == (True, True, [])


def test_grants_hold_in_an_image(inside):
    Path("data").mkdir()
    Path("data/a").write_text("granted")
    data, image = Path("data").absolute(), tiny()
    output = inside(image, f"cat {data}/a; : > {data}/b", {"allow_read": data})["output"]
    assert ("granted" in output, os.listdir(data)) == (True, ["a"])
    with registry(Store()) as allowed, registry(Store()) as other:
        ports = allowed.server_address[1], other.server_address[1]
        command = "; ".join(f": 3<>/dev/tcp/127.0.0.1/{port} && echo open {port}" for port in ports)
        output = inside(image, command, {"allow_host": allowed.host})["output"]
    assert [f"open {port}" in output for port in ports] == [True, False]
    row = inside(tiny(WorkingDir=str(data.parent)), "true", {"allow_read": data})
    assert "overlaps its working folder" in row["error"]


def test_what_is_written_to_the_root_counts_as_the_jobs(inside):
    command = "for n in 1 2 3; do cat /bin/bash > /copy$n; done"
    assert (
        "the workspace passed" in inside(tiny(), command, {"max_workspace_size": "1MB"})["output"]
    )


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"sandbox": "landlock"}, "--sandbox bwrap"),
        ({"sandbox": "none"}, "--sandbox bwrap"),
    ],
)
def test_where_it_cannot_work_nothing_is_sent(run, server, settings, fix):
    with pytest.raises(UsageError, match=fix):
        run(["plain", {"prompt": "go", "from_image": tiny()}], **settings)
    assert not server.requests


def test_a_machine_with_no_overlays_is_told_so(inside, server, monkeypatch):
    Path("bin").mkdir()
    refusing = 'case "$*" in *--overlay*) echo "no overlay here" >&2; exit 1; esac'
    Path("bin/bwrap").write_text(f'#!/bin/sh\n{refusing}\nexec {shutil.which("bwrap")} "$@"\n')
    Path("bin/bwrap").chmod(0o755)
    monkeypatch.setattr(bwrap, "_usage", lambda _: "--overlay-src")
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    with pytest.raises(UsageError, match=r"no overlay here.*Linux 5\.11"):
        inside(tiny(), "true")
    assert not server.requests


def test_score_and_shell_use_the_image_that_the_job_had(inside):
    kept = {"keep_workspace": "always"}
    inside(tiny({"mark": "first"}), "echo mine > a", kept, setup_command="echo built > /b")
    tiny({"mark": "second"})
    (row,) = batchrun.load("out").score(check="[[ $(cat /mark /b a) = firstbuilt?mine ]]").results()
    assert (row["passed"], "outside its working folder" in row["warnings"][0]) == (True, True)
    (row,) = batchrun.load("out").score(check="false").results()
    assert (row["reason"], "outside its working folder" in row["error"]) == ("check_error", True)
    done = cli("shell", "out", "j", input="cat /mark /b a\n")
    assert "firstbuilt\nmine" in done.stdout
    cli("cache", "--clear")
    assert "has changed" in cli("shell", "out", "j", input="", expect=2).stderr


def test_check_unpacks_it_and_looks_for_programs_there(inside):
    jobs = write_jobs([{"prompt": "go", "from_image": tiny(), "check": "git status"}])
    assert "needs git" in cli("check", jobs, expect=2).stderr


def test_runs_at_once_share_one_after_another_was_killed_unpacking(inside, start):
    (store := Store()).image(system(), last := layer({"mark": "whole"}))
    cache = Path(os.environ["BATCHRUN_CACHE_DIR"])
    with registry(store) as http:
        jobs = write_jobs([{"prompt": "cat /mark", "from_image": f"{http.host}/a:v1"}])
        command = "run", jobs, "--tools", "bash", "--allow-host", http.host, "-o"
        http.held = digest(last)
        killed = start(*command, "killed")
        wait_until(lambda: any(http.held in path for path, _ in http.seen))
        killed.kill()
        killed.wait()
        assert (kinds(), len(list(cache.rglob("bash")))) == ([], 1)
        http.seen.clear()
        http.release.set()
        processes = [start(*command, out) for out in "ab"]
        assert [process.wait(120) for process in processes] == [0, 0]
    assert ["whole" in rows_of(out)[0]["output"] for out in "ab"] == [True, True]
    assert sum(http.held in path for path, _ in http.seen) == len(list(cache.rglob("bash"))) == 1


@pytest.mark.debian
def test_dpkg_and_apt_work_in_a_setup(inside):
    def do(*command):
        subprocess.run(command, check=True, capture_output=True, timeout=900)

    root = os.environ.get("TEST_DEBIAN_TAR", "root.tar")
    if not os.path.exists(root):
        do("mmdebstrap", "--variant=apt", "bookworm", root)
    do("umoci", "init", "--layout", "debian")
    do("umoci", "new", "--image", "debian:v1")
    do("umoci", "raw", "add-layer", "--image", "debian:v1", root)
    script = (
        "#!/bin/sh -e\nuseradd greeter\nchown greeter /usr/bin/greet\nrunuser -u greeter true\n"
    )
    control = "Package: greet\nVersion: 1\nArchitecture: all\nMaintainer: t\nDescription: t\n"
    files = {"DEBIAN/control": control, "DEBIAN/postinst": script, "usr/bin/greet": "echo hello\n"}
    for name, text in files.items():
        (path := Path("package", name)).parent.mkdir(0o755, parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
    do("dpkg-deb", "--build", "package", "greet.deb")
    package = Path("greet.deb").read_bytes()
    listed = f"{control}Filename: greet.deb\nSize: {len(package)}\nSHA256: {digest(package)[7:]}\n"
    (mirror := Store()).blobs.update({"greet.deb": package, "Packages": listed.encode()})
    with registry(mirror, is_open=True) as http:
        setup = f"""set -e; rm -rf /etc/apt/sources.list.d/*
            echo 'deb [trusted=yes] http://{http.host}/ ./' > /etc/apt/sources.list
            apt-get update; apt-get install -y greet; dpkg --purge --force-all hostname"""
        fields = {"setup_command": setup, "check": "greet && ! type hostname", "check_from": "*"}
        row = inside("oci:debian:v1", "greet; id -un", {"allow_host": http.host}, **fields)
    assert row["passed"], row["error"]
    assert "hello\nroot\n" in row["output"]


def test_an_outside_agent_runs_in_the_image(inside):
    agent = "cat /mark; : 3<>/dev/tcp/127.0.0.1/${port%%/*}"
    row = inside(
        tiny({"mark": "found"}),
        "go",
        agent_command="port=${OPENAI_BASE_URL##*:}; " + agent,
        tools=None,
    )
    assert (row["error"], row["output"]) == (None, "found")


def test_a_service_may_have_port_80_and_a_unix_socket_beside_a_readable_folder(inside):
    if not shutil.which("perl"):
        missing("perl")
    setting = Path("/proc/sys/net/ipv4/ip_unprivileged_port_start")
    before, script = (
        setting.read_text(),
        """
        sub at { socket(S, $_[0], 1, 0)
            && ($_[2] ? connect(S, $_[1]) : bind(S, $_[1])) ? "yes " : "no " }
        print at(2, pack("S n C4 x8", 2, 80, 127, 0, 0, 1)), at(1, pack("S Z108", 1, "own"));
        print at(1, pack("S Z108", 1, $ARGV[0]), 1);""",
    )
    (store := Store()).image(system("perl"), layer({"try.pl": script}))
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as canary:
        canary.bind(f"{folder}/socket")
        canary.listen()
        row = inside(
            store.layout(), f"LC_ALL=C perl /try.pl {folder}/socket", {"allow_read": folder}
        )
    has_overlays = "--overlay-src" in bwrap._usage(shutil.which("bwrap"))
    assert row["output"].split()[:3] == ["yes", "yes" if has_overlays else "no", "no"]
    assert setting.read_text() == before
