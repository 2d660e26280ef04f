"""Job fields that come from a row of data."""

import json
from pathlib import Path

import pytest

from tests.support.helpers import cli, column, rows_of, write_jobs

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]


def test_any_field_comes_from_the_row_and_one_expression_keeps_its_type(server):
    Path("same.j2").write_text("{{ n }}\n")
    row = {"chat": CHAT, "n": 7, "stops": ["a", "b", "c"], "model": "car", "gap": None}
    fills = [
        "messages={{ chat }}", "max-tokens={{ n * 2 }}", "seed=@same.j2", "temperature={{ gap }}",
        "params.stop={{ stops[1:] | map('upper') }}", "params.top_p=0.5", "params.user=u{{ n }}",
        "tools=none",
    ]  # fmt: skip
    options = [word for fill in fills for word in ("--fill", fill)]
    cli("run", write_jobs([row]), "-o", "out", "--params", '{"top_k": 3}', *options)
    body = server.requests[0].body
    assert (body["messages"], body["max_tokens"], body["seed"]) == (CHAT, 14, 7)
    assert [body[key] for key in ("stop", "top_p", "user", "top_k")] == [["B", "C"], 0.5, "u7", 3]
    assert (body["model"], "temperature" in body, "tools" in body) == ("m", False, False)
    assert rows_of()[0]["metadata"] == row


def test_a_config_table_fills_files_as_text(server):
    Path("conf").mkdir()
    Path("conf/b.j2").write_text("{{ n }}\n")
    Path("conf/mine.toml").write_text(
        "outputs = '*'\n[fill]\nprompt = '{{ n }}'\nfiles.a.json = '{{ data }}'\n"
        "'files.b.txt' = '@b.j2'\n"
    )
    rows = [{"id": "j", "n": 1, "data": {"é": [1]}}]
    cli("run", write_jobs(rows), "-o", "out", "--config", "conf/mine.toml")
    kept = {path.name: path.read_text() for path in Path("out/artifacts").rglob("*.*")}
    assert kept == {"a.json": '{"é":[1]}', "b.txt": "1\n"}


@pytest.mark.parametrize(
    "source",
    [
        '[{"role": "user", "content": "{{ q }}"}]',
        "{{ as_text }}",
        [{"role": "user", "content": "{{ q }}"}],
    ],
)
def test_json_is_filled_part_by_part_and_messages_may_be_json_text(run, server, source):
    chat = [{"role": "user", "content": 'a "b"\n\\'}]
    run([{"q": chat[0]["content"], "as_text": json.dumps(chat)}], fill={"messages": source})
    assert server.requests[0].messages == chat


def test_a_check_that_looks_like_a_template_is_left_alone_with_a_warning(server):
    options = ("--template", "go", "--check", "test '{{ a }}' != x", "-o", "out")
    assert "--fill 'check=" in cli("run", write_jobs([{"a": "x"}]), *options).stderr
    assert rows_of()[0]["passed"]


def test_without_a_template_the_rows_own_prompt_is_asked(run, server):
    rows = [{"prompt": "hi", "tools": "hammer", "n": 3}]
    run(rows, fill={"seed": "{{ n }}"}, system="Use a {{ tools }}.")
    assert column(server.requests[0].messages, "content") == ["Use a hammer.", "hi"]


@pytest.mark.parametrize(
    ("fill", "cause"),
    [
        ("seed", "must be written as NAME=VALUE"),
        ("sede=1", "cannot set 'sede'. Did you mean seed?"),
        ("base_url={{ a }}", "cannot set 'base_url'"),
        ("id={{ a }}", "--id-field"),
        ("seed.x=1", "take a key"),
        (["seed=1", "Seed=2"], "sets seed twice"),
        ("seed={{ a", "--fill seed, line 1"),
        ("seed={{ a | nope }}", "--fill seed, line 1: No filter"),
        ("seed=@absent", "Cannot read the template file"),
        ("prompt={{ a }}", "both give the prompt"),
        ("seed={{ a }}", "jobs.jsonl:1: seed must be a whole number"),
        ("seed={{ b }}", "jobs.jsonl:1: --fill seed failed: 'b' is undefined"),
        ("params.x={{ [b] }}", "jobs.jsonl:1: .*'b' is undefined"),
        ("expect={{ gap }}", "blank in every row"),
        ("files.../x={{ a }}", "relative path"),
        ("check=cat <<'E'\n{{ a }}\nE", "quoted here-document"),
        ("check=echo $(( {{ a }} + 1 ))", "not a whole number"),
        ("check=echo \\{{ a }}", "single quotes"),
        ("check=echo {{ a * 200000 }}", "120,000 bytes"),
        ("check=echo {{ '\\x00' }}", "NUL"),
        ("check={% filter upper %}{{ a }}{% endfilter %}", "filter or call block"),
    ],
)
def test_what_cannot_be_filled_is_refused(run, server, fill, cause):
    with pytest.raises(ValueError, match=cause):
        run([{"a": "x", "gap": None}], template="go", fill=fill)
    assert not server.requests


def test_a_found_config_file_reads_no_template_outside_its_folder(run):
    Path("batchrun.toml").write_text("fill.system = '@../x'")
    with pytest.raises(ValueError, match="only --config"):
        run(["a"])


@pytest.mark.parametrize(
    "command",
    [
        "printf %s {{ v }}",
        "printf %s '{{ v }}'",
        'printf %s "{{ v }}"',
        'printf %s "$(printf %s {{ v }})"',
        "printf %s \"$(printf %s '{{ v }}')\"",
        'printf %s "`printf %s {{ v }}`"',
        "# it's {{ v }}\n: \\' \"'\" '\\' $((1 << 2)); printf %s {{ v }}",
        'printf %s "$(cat <<E\n{{ v }}\nE\n)"',
        "cat >/dev/null <<'E'\nit's\nE\nprintf %s {{ v }}",
        "{% set w %}{{ v }}{% endset %}{% for x in [w] %}printf %s {{ x }}{% endfor %}",
    ],
)
def test_a_rows_text_stays_text_in_a_command(run, command):
    texts = ["", "a  b *", "'; touch no; '", '"; touch no; "', "$(touch no) `touch no` $HOME", "\\"]
    texts += ["x\nE\ntouch no #", "-é"]
    check = f"{{ {command}\n}} > got; cmp got wanted && test ! -e no"
    fill = {"check": check, "check_files.wanted": "{{ v }}"}
    rows = run([{"v": text} for text in texts], template="go", fill=fill).results()
    assert column(rows, "passed") == [True] * len(texts)


def test_safe_makes_a_value_part_of_the_command(run):
    rows = [{"test": "test 2 = 2", "n": 1}, {"test": "test 2 = 3", "n": 1}]
    fill = {"check": "test $(({{ n }} + 1)) = 2 && {{ test | safe }}"}
    assert column(run(rows, template="go", fill=fill).results(), "passed") == [True, False]


@pytest.mark.parametrize(
    "fill", ["model={{ a }}", "params.n={{ a }}", "schema={{ a }}", "check={{ a | safe }}"]
)
def test_untrusted_rows_fill_no_field_that_a_line_may_not_set(run, fill):
    with pytest.raises(ValueError, match="--untrusted does not let a row"):
        run([{"a": "x"}], template="go", fill=fill, untrusted=True)


def test_untrusted_rows_stay_under_the_ceilings_and_may_give_a_check_its_words(run, server):
    fill = {"max_tokens": "{{ n }}", "tools": "{{ kit }}", "check": "test {{ n }} = 9000"}
    rows = [{"n": 9000, "kit": ["bash", "list_files"]}]
    (row,) = run(rows, template="go", fill=fill, untrusted=True, max_tokens=4096).results()
    body = server.requests[0].body
    assert (body["max_tokens"], row["passed"]) == (4096, True)
    assert [tool["function"]["name"] for tool in body["tools"]] == ["list_files"]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{ basket.items }} {{ basket['keys'] | default('-') }}", '["egg"] -'),
        ("{% for k, v in basket.items() %}{{ k }}{% endfor %}", "items"),
        ("{{ range | d('-') }} {{ namespace is defined }} {{ dict(a=1) }}", '- false {"a":1}'),
        ("{{ basket.values is defined }}", "false"),
        ("{{ html | tojson }}", json.dumps("<é> & 'x'", ensure_ascii=False)),
        ("{{ html | tojson + '<' }}", "\"<é> & 'x'\"<"),
        ("{{ gap | default('-') }}{{ absent | d('-') }}{{ 0 | default(1) }}", "--0"),
        ("{{ yes }} {{ Yes }} {{ n }}\r\n{{ basket }}\n", 'true true 1.5\n{"items":["egg"]}'),
        ("{{ Yes }} {{ n }}\r\n{{ basket }}\n", 'true 1.5\n{"items":["egg"]}'),
    ],
)
def test_a_template_reads_the_row_as_json_data(run, server, template, text):
    row = {"basket": {"items": ["egg"]}, "html": "<é> & 'x'", "gap": None, "Yes": True, "n": 1.5}
    run([row], template=template)
    assert server.requests[0].messages[0]["content"] == text


@pytest.mark.parametrize("field", ["attach", "inputs"])
def test_an_empty_cell_does_not_name_a_whole_folder(run, field):
    with pytest.raises(ValueError, match="photos/, with no name at its end"):
        run([{"prompt": "a", "file": ""}], fill={field: "photos/{{ file }}"})


def test_a_row_that_the_template_fails_on_keeps_its_data(run):
    rows = [{"id": "a", "text": "x", "team": "t"}, {"id": "b", "text": None, "team": "t"}]
    _, bad = run(rows, template="{{ text }}", skip_invalid=True).results()
    assert (bad["reason"], bad["metadata"]) == ("invalid_job", {"text": None, "team": "t"})
