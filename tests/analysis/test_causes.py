import pytest

from tests.support.helpers import cli_json

UUIDS = "3f2a9c1e-77b0-4c55-9d1f-0a6b8e2c4d10", "deadbeef-aaaa-4bbb-8ccc-abcdefabcdef"
CAUSES = {
    "HTTP 500: Sorry (request id: …).": [
        f"HTTP 500: Sorry (request id: {name})." for name in (*UUIDS, "req_011CXy", "qWeRtY")
    ],
    "HTTP 503: Sorry (request id: 7).": ["HTTP 503: Sorry (request id: 7)."] * 3,
    "gpt-4o takes 8,192 tokens, not …. Trace …": [
        "gpt-4o takes 8,192 tokens, not 9000. Trace req_abcdefgh",
        "gpt-4o takes 8,192 tokens, not 120,500.5. Trace deadbeefcafe",
    ],
    "Another matter.": ["Another matter."],
}


@pytest.mark.parametrize("field", ["error", "warning"])
def test_texts_that_differ_only_in_an_id_or_a_number_are_one_cause(grown, field):
    texts = [text for group in CAUSES.values() for text in group]
    failure = {"status": "failed", "reason": "server_error"}
    folder = grown(len(texts), lambda n: failure | {"error": texts[n], "warnings": [texts[n]]})
    found = cli_json("summary", folder)[f"{field}s"]
    assert [(cause[field], cause["count"]) for cause in found] == [
        (text, len(group)) for text, group in CAUSES.items()
    ]
