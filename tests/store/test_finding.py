import batchrun
from tests.support.helpers import write_jobs


def test_the_link_to_the_latest_run_does_not_hide_the_others_from_reuse(server):
    for prompts in (["a"], ["b"], ["a", "b"]):
        batchrun.run(write_jobs(prompts), reuse="runs")
    assert server.prompts == ["a", "b"]
