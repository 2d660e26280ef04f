"""Classes as schemas, and tools that are described by hand."""

import dataclasses
from typing import Literal

import pydantic
import pytest

import batchrun
from tests.support.server import steps
from tests.support.wire import Say, call

QUERY = {"type": "object", "properties": {"q": {"type": "string"}}, "required": ["q"]}


class Part(pydantic.BaseModel):
    kind: Literal["bolt", "nut"]


class Order(pydantic.BaseModel):
    parts: list[Part]


@dataclasses.dataclass
class Piece:
    kind: Literal["bolt", "nut"]


@dataclasses.dataclass
class Kit:
    parts: list[Piece]


@dataclasses.dataclass
class Tree:
    kind: Literal["bolt", "nut"] = "nut"
    parts: "list[Tree]" = dataclasses.field(default_factory=list)


@pytest.mark.parametrize("shape", [Order, Kit, Tree])
def test_a_class_is_a_schema_for_the_run_or_a_job(server, shape):
    answers = {2: '{"parts": [{"kind": "nail"}]}', 4: '{"parts": [{"kind": "nut"}]}'}
    server.script = lambda request: Say(answers[len(request.messages)])
    job = {"prompt": "go", "tools": []}
    (of_run,) = batchrun.run([job], schema=shape).results()
    (of_job,) = batchrun.run([job | {"schema": shape}]).results()
    assert (of_run["data"], of_run["steps"]) == ({"parts": [{"kind": "nut"}]}, 2)
    assert of_job["fingerprint"] == of_run["fingerprint"]
    assert server.requests[0].body["response_format"]["json_schema"]["schema"]["type"] == "object"


@pytest.mark.parametrize("shape", [int, dataclasses.make_dataclass("Odd", [("x", complex)])])
def test_a_class_with_no_schema_is_refused(server, shape):
    with pytest.raises(ValueError, match=shape.__name__):
        batchrun.run([{"prompt": "go"}], schema=shape)
    with pytest.raises(ValueError, match=f"jobs:1: {shape.__name__}"):
        batchrun.run([{"prompt": "go", "schema": shape}])


def test_one_function_serves_as_several_tools(one, server):
    async def find(q: str) -> str:
        """Its own words."""
        return q.upper()

    tools = [batchrun.tool(name="a", description="Other.")(find), batchrun.tool(find, name="b")]
    server.script = steps(call("a", q="x"), call("b", q="y"), Say("done"))
    assert one({"tools": tools})["status"] == "ok"
    offered = [tool["function"] for tool in server.requests[0].body["tools"]]
    assert [tool["description"] for tool in offered] == ["Other.", "Its own words."]
    assert (server.requests[-1].results, find.__name__) == (["X", "Y"], "find")


def test_arguments_are_held_to_a_given_schema(one, server):
    @batchrun.tool(schema=QUERY)
    def find(q, workspace, is_admin=False):
        return [q, is_admin, workspace.is_dir()]

    calls = call("find", q=1), call("find", q="x", is_admin=True), call("find", q="x")
    server.script = steps(*calls, Say("done"))
    one({"tools": [find]})
    mistyped, unlisted, found = server.requests[-1].results
    assert server.requests[0].body["tools"][0]["function"]["parameters"] == QUERY
    assert "not of type 'string'" in mistyped
    assert "there is no 'is_admin'" in unlisted
    assert found == '["x",false,true]'


def test_a_tools_schema_may_be_a_class(one, server):
    order = batchrun.tool(lambda **fields: fields, name="order", schema=Order)
    server.script = steps(call("order", parts=[{"kind": "nut"}]), Say("done"))
    one({"tools": [order]})
    assert server.requests[-1].results == ['{"parts":[{"kind":"nut"}]}']
    assert b"$ref" not in server.requests[0].data


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"name": "two words"}, "Rename the tool"),
        ({"name": "bash"}, "is taken"),
        ({"schema": {"type": "string"}}, '"type": "object"'),
        ({"schema": Order}, "does not fit its schema"),
        ({"schema": QUERY | {"properties": {"q": {"type": "word"}}}}, "is not valid at"),
        ({"schema": QUERY | {"properties": {"q": {"$ref": "#"}}}}, "must name an entry"),
    ],
)
def test_a_tool_that_cannot_work_is_refused(one, options, words):
    with pytest.raises(ValueError, match=words):
        one({"tools": [batchrun.tool(lambda q: q, **{"name": "find"} | options)]})
