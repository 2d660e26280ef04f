"""The vendors' own SDKs against the test server, with every reply checked against their types."""

import json

import pytest

from tests.support.batch_server import EXPIRE, error
from tests.support.wire import Say

PROMPTS = ("ok", "bad", "late")


@pytest.fixture(autouse=True)
def one_of_each(server):
    outcomes = {"ok": Say("fine"), "bad": error(400, "No."), "late": EXPIRE}
    server.script = lambda request: outcomes[request.prompt]


def asking(prompt):
    return {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": prompt}]}


def routes(server):
    return {route for route, _ in server.calls}


def test_openai(server):
    import openai

    url = "/v1/chat/completions"
    lines = [{"custom_id": p, "method": "POST", "url": url, "body": asking(p)} for p in PROMPTS]
    content = "".join(json.dumps(line) + "\n" for line in lines).encode()
    with openai.OpenAI(api_key="k", max_retries=0, _strict_response_validation=True) as sdk:
        files = [sdk.files.create(file=("in.jsonl", content), purpose="batch") for _ in range(3)]
        made = [
            sdk.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h")
            for file in files
        ]
        assert [each.input_file_id for each in sdk.batches.list()] == [f.id for f in files[::-1]]
        assert [each.filename for each in sdk.files.list(purpose="batch")] == ["in.jsonl"] * 3

        ended = sdk.batches.retrieve(made[0].id)
        assert (ended.status, ended.request_counts.completed) == ("expired", 1)
        good = json.loads(sdk.files.content(ended.output_file_id).text)
        assert good["response"]["body"]["choices"][0]["message"]["content"] == "fine"
        late, bad = map(json.loads, sdk.files.content(ended.error_file_id).text.splitlines())
        assert (late["error"]["code"], bad["response"]["status_code"]) == ("batch_expired", 400)

        assert sdk.batches.cancel(made[1].id).status == "cancelling"
        assert sdk.batches.retrieve(made[1].id).status == "cancelled"
        server.validate = lambda batch: [{"code": "invalid_request", "message": "No.", "line": 2}]
        assert sdk.batches.retrieve(made[2].id).errors.data[0].line == 2
        assert sdk.files.delete(files[0].id).deleted
        with pytest.raises(openai.NotFoundError):
            sdk.files.delete(files[0].id)
    assert len(routes(server)) == 8


def test_anthropic(server):
    import anthropic

    requests = [{"custom_id": prompt, "params": asking(prompt)} for prompt in PROMPTS]
    with anthropic.Anthropic(api_key="k", max_retries=0, _strict_response_validation=True) as sdk:
        batches = sdk.messages.batches
        made = [batches.create(requests=requests).id for _ in range(3)]
        assert [each.id for each in batches.list()] == made[::-1]
        assert batches.cancel(made[1]).processing_status == "canceling"
        counts = batches.retrieve(made[0]).request_counts
        assert (counts.succeeded, counts.errored, counts.expired) == (1, 1, 1)

        results = {line.custom_id: line.result for line in batches.results(made[0])}
        assert results["ok"].message.content[0].text == "fine"
        assert results["bad"].error.error.type == "invalid_request_error"
        assert results["late"].type == "expired"
        assert {line.result.type for line in batches.results(made[1])} == {"canceled"}
    assert routes(server) == {"create", "list_batches", "cancel", "poll", "results"}
