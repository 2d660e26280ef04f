from tests.support.helpers import ESCAPES, MARKUP, cli, on_terminal
from tests.support.server import Raw, tries
from tests.support.wire import Say


def test_a_conversation_reads_in_order(night):
    text = cli("show", night, "007").stdout
    parts = ["[user]", "let me look", '{"path":"note"}', "4711", "context 10% of 1,000", "passed"]
    assert sorted(parts, key=text.index) == parts
    assert "\x1b" not in text


def test_thinking_is_dimmed_on_a_terminal(night):
    assert "\x1b[2m  let me look\x1b[0m" in on_terminal("show", night, "007")


def test_escape_codes_stay_text_on_a_terminal(night):
    shown = on_terminal("show", night, MARKUP + ESCAPES)
    assert r"\x1b[2J\x1b]0;title\x07\x9b1m\u202e" in shown
    assert not any(code in shown for code in ("\x1b[2J", "\x07", "\x9b", "\u202e"))


def test_retries_are_shown_and_each_request_is_the_one_sent(server, run):
    server.script = tries(Raw(500, {"error": "hiccup"}), Say("fine"))
    folder = run(["é"]).path
    assert "[retry]\n  HTTP 500: hiccup" in cli("show", folder, "é").stdout
    assert (
        cli("show", folder, "é", "--request", 2).stdout == server.requests[1].data.decode() + "\n"
    )
    assert "sent 2 request" in cli("show", folder, "é", "--request", 3, expect=2).stderr


def test_a_near_miss_gets_a_suggestion(night):
    assert "Did you mean 'refused'?" in cli("show", night, "Refuse", expect=2).stderr


def test_follow_watches_until_the_job_ends(live, start):
    watcher = start("show", "out", "held", "--follow")
    assert any("The folder is empty" in line for line in watcher.stdout)
    assert watcher.poll() is None
    live.release()
    rest = watcher.stdout.read()
    assert "answer to held" in rest and rest.endswith("[ok]\n")
    assert watcher.wait() == 0


def test_a_job_with_several_rows_lists_them(run):
    folder = run(["a"], samples=2, vary=["seed=1", "seed=5"], expect="b").path
    lines = cli("show", folder, "a").stdout.splitlines()
    ids = [f"a@seed={seed}#{sample}" for seed in (1, 5) for sample in (1, 2)]
    assert lines[1:] == [f"  {each}  did not pass" for each in ids]
    assert "has 2 rows" in cli("show", folder, "a@seed=5", "--request", 1, expect=2).stderr
    only = run(["a"], vary=["seed=1"]).path
    assert cli("show", only, "a").stdout.startswith("job a@seed=1\n")
