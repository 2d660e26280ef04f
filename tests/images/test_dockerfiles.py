"""Dockerfiles, and the names of images."""

import base64
import json
import os
import socket
import tarfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchrun.inputs import dockerfile
from tests.support.helpers import ROOT, cli, cli_json, rows_of, write_jobs
from tests.support.images import Store, layer, link, registry, system, tiny
from tests.support.repos import git, make_repo, patched
from tests.support.server import steps
from tests.support.wire import Say, call

BASE = {"bin/sh": link("bash"), "lib2": link("opt/lib"), "opt/lib/old": "", "gone": ""}


@pytest.fixture
def built(inside):
    """Run a command in what a Dockerfile builds on the image `base`."""
    image_map = {"base": tiny(BASE, Env=["PATH=/bin", "A=base"])}

    def run_in_it(text, command, files=(), **settings):
        for name, content in {"Dockerfile": text, **dict(files)}.items():
            Path("ctx", name).parent.mkdir(parents=True, exist_ok=True)
            Path("ctx", name).write_text(content)
        return inside("ctx/Dockerfile", command, {"image_map": image_map, **settings})

    return run_in_it


def said(row):
    return (row["error"] or row["output"]).removesuffix("\n[exit code 0]")


def test_the_usual_instructions(built):
    text = """# a comment
        ARG TAG=1.0
        FROM base:${TAG} AS first
        ARG WHO="the world"
        ENV A="$A and more" B=${UNSET:-two} \\
            # between
            C='$kept'
        WORKDIR /srv
        workdir app
        COPY a.txt *.md sub /tmp/in/
        RUN echo "$WHO" > made && mv /tmp/in/a.txt . && rm /gone
        COPY --chmod=755 run /lib2/tool
        SHELL ["/bin/bash", "-c"]
        RUN <<END
[[ $B = two ]] && echo bash > by
END
        RUN cat <<-'ONE' > doc && echo "<<NOT"
\t$A
\tONE
        COPY <<END /inline
$B
END
        RUN ["/bin/sh", "-c", "echo json > json"]
        EXPOSE 80
        CMD ["nothing"]
    """
    files = {"a.txt": "a\n", "b.md": "", "sub/c": "", "run": "echo tool", "skip.md": ""}
    files |= {".dockerignore": "s*.md\n", ".env": "SECRET=1"}
    command = (
        "echo $PWD $A $B $C $WHO /tmp/in/* /gon?; cat a.txt made by doc /inline json; /opt/lib/tool"
    )
    assert said(built(text, command, files)).split("\n") == [
        "/srv/app base and more two $kept /tmp/in/b.md /tmp/in/c /gon?",
        *("a", "the world", "bash", "$A", "two", "json", "tool"),
    ]
    assert "SECRET" not in said(built("FROM base\nCOPY . /all", "cat /all/.e*"))


def test_several_stages_and_an_archive(built):
    Path("ctx").mkdir()
    with tarfile.open("ctx/pack.tar.xz", "w:xz") as tar:
        Path("packed").write_text("packed\n")
        tar.add("packed", "dir/packed")
    text = """FROM base AS make
        RUN mkdir /out && echo built > /out/x && echo no > /out/y && echo > /left
        RUN rm /out/y
        FROM base AS unused
        RUN exit 1
        FROM base
        COPY --from=make /out /got
        ADD pack.tar.xz /got
    """
    row = built(text, "echo /got/* /lef?; cat /got/x /got/dir/packed")
    assert said(row) == "/got/dir /got/x /lef?\nbuilt\npacked"


def test_an_edit_rebuilds_from_its_step_on(built, server):
    text = "FROM base\nRUN echo $SRANDOM > /one\nCOPY f /\nRUN echo $SRANDOM > /two"
    first = said(built(text, "cat /one /two", {"f": "1"})).split()
    assert (said(built(f"# new\n{text}", "cat /one /two")).split(), len(server.requests)) == (
        first,
        2,
    )
    second = said(built(text, "cat /one /two", {"f": "2"})).split()
    assert (second[0] == first[0], second[1] == first[1]) == (True, False)
    assert [entry["kind"] for entry in cli_json("cache")["entries"]].count("image") == 1


def test_a_failure_names_its_line_and_costs_no_request(built, server):
    row = built("FROM base\n\nRUN echo so sorry; exit 3", "true")
    assert (row["reason"], server.requests) == ("setup_error", [])
    assert all(words in row["error"] for words in ("line 3", "exit 3", "so sorry"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("USER app", "line 2, USER: commands can run only as root"),
        ('ENTRYPOINT ["x"]', "line 2, ENTRYPOINT"),
        ("ADD https://example.invalid/a /", "only local files"),
        ("RUN --mount=type=secret,id=a true", "only a cache"),
        ("RUN <<END", "has no end"),
        ("COPY ../canary /", "there is no ../canary"),
        ("COPY out /", "there is no out"),
        ("COPY up/canary /", "there is no up/canary"),
        ("COPY --from=../layout /bin /", "no name of an image"),
        ("RUN pip install six", "Pass --setup-network"),
        ("FROM python:3.13-slim", "--allow-host registry-1.docker.io, or --setup-network"),
    ],
)
def test_what_is_refused_before_the_run(built, line, message):
    Path("canary").write_text("alive")
    Path("ctx").mkdir()
    Path("ctx/out").symlink_to(Path("canary").absolute())
    Path("ctx/up").symlink_to("..")
    with pytest.raises(ValueError, match=message):
        built(f"FROM base\n{line}", "true")


def test_no_link_leads_a_copy_out_of_the_image(built):
    (canary := Path("canary").absolute()).mkdir()
    text = f"FROM base AS a\nRUN ln -s {canary} /link\nCOPY f /link/\n"
    text += "FROM base\nCOPY --from=a /link /got"
    (canary / "secret").touch()
    assert said(built(text, "echo /got/*", {"f": ""})) == "/got/f"
    assert os.listdir(canary) == ["secret"]


def test_setup_network_is_for_builds_and_setups_alone(built):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        reach = f"bash -c ': >/dev/tcp/127.0.0.1/{listener.getsockname()[1]}' 2>/dev/null"
        text, command = f"FROM base\nRUN {reach}", f"{reach} || echo closed"
        assert built(text, command)["reason"] == "setup_error"
        assert said(built(text, command, setup_network=True, setup_command=reach)) == "closed"
        offline = {"setup_network": False, "forget": "setup_command"}
        assert said(built(text, command, **offline)) == "closed"


def test_a_repository_in_the_image_gives_a_patch(built):
    repo = make_repo(Path("ctx").absolute(), {"a.c": "one\n", ".gitignore": "*.o\n"})
    commit = git(repo, "rev-parse", "HEAD")
    text = "FROM base\nWORKDIR /testbed\nCOPY . .\nRUN echo built > a.o"
    row = built(text, "cat a.o; echo two >> a.c; echo again > a.o")
    assert (said(row), row["base_commit"], row["repo"], row["warnings"]) == (
        "built",
        commit,
        None,
        [],
    )
    assert {name: content for name, (_, content) in patched(repo).items()} == {
        "a.c": b"one\ntwo\n",
        ".gitignore": b"*.o\n",
    }
    assert "--repo" in cli("apply", "out", "--where", "true", expect=1).stderr
    cli("apply", "out", "--where", "true", "--repo", repo)
    assert git(repo, "show", "batchrun/j:a.c") == "one\ntwo"


def test_a_login_a_busy_registry_and_a_cached_image_that_needs_none(inside, monkeypatch):
    (store := Store()).image(system(), b"", layer({"note": "pulled"})[:518], packer="gzip")
    login = base64.b64encode(b"user:secret").decode()
    monkeypatch.setenv("DOCKER_CONFIG", os.getcwd())
    with registry(store) as http:
        Path("config.json").write_text(json.dumps({"auths": {http.host: {"auth": login}}}))
        http.failures = [503]
        name = f"{http.host}/team/tiny:v1"
        assert said(inside(name, "cat /note", {"allow_host": http.host})) == "pulled"
        sent = {path.startswith("/token") for path, given in http.seen if given == f"Basic {login}"}
        http.seen.clear()
        assert said(inside(name, "cat /note # 2", {"forget": "allow_host"})) == "pulled"
        assert (sent, http.seen) == ({True}, [])


@given(st.lists(st.text("ab $'\"\\{}", min_size=1), max_size=4))
def test_escaped_words_are_read_as_they_were(given_words):
    text = " ".join("".join(f"\\{letter}" for letter in word) for word in given_words)
    assert dockerfile.words(text, {"a": "x"}) == given_words


def test_rows_in_swebenchs_shape_need_only_the_config_file(inside, server):
    repo = make_repo(Path("testbed").absolute(), {"a.py": "one\n"})
    files = {
        f"testbed/{p.relative_to(repo)}": p.read_bytes()
        for p in Path(repo).rglob("*")
        if p.is_file()
    }
    image_map = f"swebench/sweb.eval.x86_64.a_1776_b-1={tiny(files, WorkingDir='/testbed')}"
    server.script = steps(call("bash", command="echo two >> a.py"), Say("done"))
    rows = write_jobs(
        [{"instance_id": "A__b-1", "problem_statement": "It lacks two.", "patch": "gold"}]
    )
    cli("run", rows, "--config", ROOT / "jobs/swebench.toml", "--image-map", image_map, "-o", "out")
    said = json.loads(cli("export", "out", "--format", "swebench", "--to", "-").stdout)
    assert (said["instance_id"], said["model_patch"][-10:]) == ("A__b-1", " one\n+two\n")
    assert "gold" not in server.requests[0].data.decode()
    with Path("out", rows_of()[0]["artifacts"][0]).open("ab") as patch:
        patch.write(b"+caf\xe9\n")
    done = cli("export", "out", "--format", "swebench", "--to", "-")
    assert (done.stdout, "not UTF-8" in done.stderr) == ("", True)
