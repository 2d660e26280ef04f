import pytest

from tests.support.helpers import column
from tests.support.server import Raw, steps
from tests.support.wire import Say


@pytest.fixture(autouse=True)
def counts(server):
    server.script = steps(Say("fine", tokens=(100_000, 10_000), cached=40_000))


@pytest.mark.parametrize(
    ("settings", "cost"),
    [
        ({}, None),
        ({"model": "ollama:gpt-4o-mini"}, None),
        ({"price": "1,10"}, 0.2),
        ({"price": "1,10,0.5"}, 0.18),
        # $0.15 fresh, $0.075 cached and $0.60 out, for a million tokens.
        ({"model": "openai:gpt-4o-mini"}, 0.018),
    ],
)
def test_cost_comes_from_the_flag_or_the_bundled_prices(one, settings, cost):
    assert one(settings)["cost_usd"] == cost


def test_the_given_price_does_not_displace_another_models_known_one(run):
    jobs = ["a", {"prompt": "b", "model": "gpt-4o-mini"}]
    assert column(run(jobs, price="1,10").results(), "cost_usd") == [0.2, 0.018]


def test_the_servers_own_figure_wins(one, server):
    choice = {"message": {"content": "fine"}, "finish_reason": "stop"}
    server.script = steps(Raw(body={"choices": [choice], "usage": {"prompt_tokens": 1, "cost": 2}}))
    assert repr(one({"price": "1,1"})["cost_usd"]) == "2.0"


def test_a_dollar_budget_needs_a_price(one, server):
    with pytest.raises(ValueError, match="--price IN,OUT"):
        one({"budget_usd": 1})
    assert not server.requests
