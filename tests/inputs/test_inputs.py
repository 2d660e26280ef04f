from pathlib import Path

import pytest

from tests.support.helpers import write_jobs


@pytest.fixture(autouse=True)
def files(isolated):
    for name in ("data/a.txt", "data/deep/b.txt", "data/.env", "data/keys", "../outside/c.txt"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"# {name}")


def copied(row):
    return [path.removeprefix("artifacts/1/") for path in row["artifacts"]]


def test_a_folder_is_copied_without_secrets_or_runs(one, run):
    run(["a"], out="data/earlier")
    Path("data/link").symlink_to("a.txt")
    Path("data/innocent").symlink_to(".env")
    row = one({"env_file": "data/keys", "out": "out"}, inputs=["data"], outputs=["**"])
    assert copied(row) == ["data/a.txt", "data/deep/b.txt", "data/link"]
    assert Path("out/artifacts/1/data/link").read_text() == "# data/a.txt"


def test_inputs_are_relative_to_the_jobs_file(run):
    path = write_jobs([{"prompt": "x", "inputs": "a.txt", "outputs": "*"}], "data/jobs.jsonl")
    assert copied(next(run(path).results())) == ["a.txt"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("../outside/c.txt", "leads outside"),
        ("door", "leads outside"),
        ("holds-door", "leads outside"),
        ("data/.env", "never copied"),
        ("batchrun.toml", "never copied"),
        ("earlier/results.jsonl", "never copied"),
        ("absent", "cannot read absent"),
        ("loop", "link to itself"),
    ],
)
def test_what_may_not_be_an_input_is_a_bad_line(one, run, name, cause):
    run(["a"], out="earlier")
    Path("batchrun.toml").touch()
    Path("door").symlink_to("../outside")
    for folder, target in (("holds-door", "../../outside"), ("loop", Path("loop").absolute())):
        Path(folder).mkdir()
        Path(folder, "link").symlink_to(target)
    with pytest.raises(ValueError, match=f":1: inputs: .*{cause}"):
        one(inputs=[name])


def test_allow_read_opens_another_folder_and_untrusted_closes_the_own(one):
    settings = {"allow_read": "../outside", "untrusted": True}
    assert copied(one(settings, inputs=["../outside/c.txt"], outputs="**")) == ["outside/c.txt"]
    with pytest.raises(ValueError, match="leads outside"):
        one(settings, inputs=["data/a.txt"])


def test_inputs_that_cannot_fit_are_refused_before_the_run(one):
    with pytest.raises(ValueError, match="--max-file-size"):
        one({"max_file_size": 4}, inputs=["data"])
