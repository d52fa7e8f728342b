"""The gateway as its clients see it: a real process, called with the official client."""

import json

import httpx
import openai
import pytest
from serving.rig import script, serving, wait_for

from sys3.cli import main

KEYS = {name: f"sk-secret-of-{name}" for name in ("alice", "bob", "carol")}
COT = "<mode:cot> two and two\nAnswer: 4"
LONG = "<mode:cot> " + "word " * 38 + "end"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, upstream):
    keys = ",".join(f"{name}:{key}" for name, key in KEYS.items())
    with serving(tmp_path_factory.mktemp("api"), "--upstream", upstream.url, SYS3_API_KEYS=keys) as served:
        budget(served, "grant", "alice", 10**6)
        yield served
        served.settle()
        assert served.replay().fault is None
        assert "Traceback" not in served.log.read_text()
        assert not any(b"sk-secret" in path.read_bytes() for path in [served.log, *served.state.iterdir()])


@pytest.fixture(scope="module")
def ask(gateway):
    clients = {name: gateway.client(key) for name, key in KEYS.items()}

    def ask(messages, name="alice", sys3=None, **params):
        params.setdefault("extra_body", {"sys3": sys3})
        return clients[name].chat.completions.create(model="trained", messages=messages, **params)

    return ask


def budget(gateway, *words):
    main(["budget", *map(str, words), "--state_dir", str(gateway.state)])


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def test_a_reply_loses_its_mode_token_and_reports_it(gateway, ask):
    before = gateway.account("alice").budget
    reply = ask(script(COT))
    assert reply.choices[0].message.content == "two and two\nAnswer: 4"
    assert reply.sys3 == {
        "mode": "cot",
        "price": 0.005,
        "tokens": 5,
        "stop_reason": "single_pass",
        "calls": 1,
    }
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (7, 5)
    assert gateway.account("alice").budget == before - 5
    steps = gateway.steps(reply.id)
    assert [step["kind"] for step in steps] == ["think", "act", "observe", "reflect"]
    assert steps[0]["model_version"] == reply.system_fingerprint
    assert steps[2]["text"].startswith("<mode:cot>")


@pytest.mark.parametrize(
    "reply", [COT, "<mode: <cot> x", "<mo", "no mode here", "<mode:cot>", "<mode:cot> <mode:cot> é"]
)
def test_a_stream_equals_the_whole_reply(ask, reply):
    whole = ask(script(reply))
    chunks = list(ask(script(reply), stream=True, stream_options={"include_usage": True}))
    assert text_of(chunks) == whole.choices[0].message.content
    assert chunks[-2].choices[0].finish_reason == "stop"
    assert (chunks[-1].usage, chunks[-2].sys3) == (whole.usage, whole.sys3)


@pytest.mark.parametrize(
    ("params", "price"),
    [
        ({"reasoning_effort": "low"}, 0.2),
        ({"reasoning_effort": "high"}, 0.0005),
        ({"sys3": {"price": 0.01}}, 0.01),
        ({"extra_body": {"chat_template_kwargs": {"price": 0.2}}}, 0.2),
    ],
)
def test_each_way_to_set_the_price_reaches_the_template(ask, upstream, params, price):
    assert ask(script(COT), **params).sys3["price"] == price
    assert upstream.bodies[-1]["chat_template_kwargs"] == {"price": price}


def test_a_forced_mode_is_a_prefix_with_that_modes_cap(ask, upstream):
    reply = ask(script("4"), sys3={"mode": "direct"})
    assert (reply.sys3["mode"], reply.sys3["tokens"], reply.choices[0].message.content) == ("direct", 2, "4")
    sent = upstream.bodies[-1]
    assert sent["messages"][-1] == {"role": "assistant", "content": "<mode:direct>"}
    assert (sent["max_tokens"], sent["continue_final_message"]) == (8, True)


def test_common_message_shapes_and_sampling_pass_through(ask, upstream):
    earlier = ask(script(COT)).choices[0].message.model_dump()
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    history = [{"role": "developer", "content": "be kind"}, {"role": "user", "content": parts}, earlier]
    ask(history + script(COT), temperature=0, stop="END", seed=3, n=1, logprobs=False, presence_penalty=0.5)
    sent = upstream.bodies[-1]
    assert sent["messages"][:2] == [
        {"role": "system", "content": "be kind"},
        {"role": "user", "content": "a\nb"},
    ]
    assert [sent[key] for key in ("temperature", "stop", "seed", "presence_penalty")] == [0, ["END"], 3, 0.5]


@pytest.mark.parametrize("sys3", [None, {"think_or_answer": True}])
def test_a_penalty_that_is_turned_off_overrides_the_models_own_default(ask, upstream, sys3):
    off = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0, "min_p": 0}
    ask(script(COT), extra_body=off | {"sys3": sys3})
    assert {key: upstream.bodies[-1].get(key) for key in off} == off


def test_minus_one_means_no_seed_and_no_thinking_budget_as_in_vllm(ask, upstream):
    ask(script(COT), extra_body={"seed": -1, "thinking_token_budget": -1})
    assert upstream.bodies[-1].keys().isdisjoint({"seed", "thinking_token_budget"})


def test_max_tokens_is_named_as_the_reason(ask):
    reply = ask(script(LONG), max_completion_tokens=6)
    assert (reply.choices[0].finish_reason, reply.sys3["stop_reason"], reply.sys3["tokens"]) == (
        "length",
        "max_tokens",
        6,
    )


USER = {"role": "user", "content": "hi"}
REFUSED = [
    ({"sys3": {"price": 0.3}}, "sys3.price"),
    ({"chat_template_kwargs": {"price": 0}}, "chat_template_kwargs.price"),
    ({"chat_template_kwargs": {"price": "0.01"}}, "chat_template_kwargs.price"),
    ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs.chat_template"),
    ({"reasoning_effort": "extreme"}, "reasoning_effort"),
    ({"reasoning_effort": "low", "sys3": {"price": 0.005}}, "reasoning_effort"),
    ({"sys3": {"mode": "deep"}}, "sys3.mode"),
    ({"sys3": {"mode": "cot"}, "max_tokens": 1}, "max_tokens"),
    ({"sys3": {"think_or_answer": True}, "temperature": 0}, "temperature"),
    ({"sys3": {"think_or_answer": True}, "response_format": {"type": "json_object"}}, "response_format"),
    ({"sys3": {"prise": 1}}, "sys3.prise"),
    ({"n": 129}, "n"),
    ({"best_of": 2}, "best_of"),
    ({"use_beam_search": True}, "use_beam_search"),
    ({"max_new_tokens": 999}, "max_new_tokens"),
    ({"chat_template": "x"}, "chat_template"),
    ({"prompt": "x"}, "prompt"),
    ({"echo": True}, "echo"),
    ({"tools": [{"type": "function"}]}, "tools.0.function"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tool_choice": "sometimes"}, "tool_choice"),
    ({"response_format": {"type": "xml"}}, "response_format.type"),
    ({"continue_final_message": True}, "continue_final_message"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": True}, "max_tokens"),
    ({"max_tokens": 3, "max_completion_tokens": 4}, "max_completion_tokens"),
    ({"temperature": float("nan")}, "temperature"),
    ({"stream_options": {"include_usage": True}}, "stream_options"),
    ({"messages": []}, "messages"),
    ({"messages": None}, "messages"),
    ({"messages": ["hi"]}, "messages.0"),
    ({"messages": [{"role": "user"}]}, "messages.0.content"),
    ({"messages": [{"role": "robot", "content": "x"}, USER]}, "messages.0.role"),
    ({"messages": [USER] * 2049}, "messages"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0"),
    ({"messages": [{"role": "system", "content": "hi"}]}, "messages"),
]
MALFORMED = [
    b"",
    b"{",
    b"[]",
    b"\xff",
    b"[" * 100_000,
    b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
]


def test_bad_requests_get_openai_errors_and_spend_nothing(gateway, upstream):
    before = gateway.account("alice"), len(gateway.steps()), len(upstream.bodies)
    with httpx.Client(base_url=gateway.url, headers={"Authorization": f"Bearer {KEYS['alice']}"}) as http:

        def error(status, content, path="/chat/completions", **options):
            response = http.post(path, content=content, **options)
            assert response.status_code == status, response.text
            assert response.json()["error"].keys() == {"message", "type", "param", "code"}
            return response.json()["error"]

        for change, param in REFUSED:
            refused = error(400, json.dumps({"messages": [USER], **change}))
            assert (refused["param"], param in refused["message"]) == (param, True)
        for raw in MALFORMED:
            assert error(400, raw)["code"] == "invalid_json"
        good = json.dumps({"messages": [USER]})
        error(413, good + " " * 2**20)
        error(413, iter([good.encode(), b" " * 2**20]))
        error(404, json.dumps({"messages": [USER], "model": "gpt-4"}))
        error(404, good, "/embeddings")
        error(405, good, "/models")
        for header in ("", "Bearer", "Bearer sk-secret-wrong", "Bearer alice", KEYS["alice"]):
            assert "sk-secret" not in error(401, good, headers={"Authorization": header})["message"]
    assert (gateway.account("alice"), len(gateway.steps()), len(upstream.bodies)) == before


def test_a_budget_is_spent_to_the_token_and_only_a_grant_revives_it(gateway, ask):
    budget(gateway, "grant", "bob", 12)
    assert ask(script(COT), "bob").sys3["stop_reason"] == "single_pass"
    cut = ask(script(LONG), "bob")
    assert (cut.sys3["stop_reason"], cut.sys3["tokens"], cut.choices[0].finish_reason) == (
        "budget",
        7,
        "length",
    )
    for stream in (False, True):
        with pytest.raises(openai.RateLimitError, match="exhausted") as refused:
            ask(script(COT), "bob", stream=stream)
        assert refused.value.code == "insufficient_quota"
    assert [step.get("refused") or step.get("stop") for step in gateway.steps()[-2:]] == ["budget", "budget"]
    budget(gateway, "grant", "bob", 5)
    assert ask(script(COT), "bob").sys3["stop_reason"] == "single_pass"


def test_a_keys_own_target_moves_its_price_and_cuts_nothing(gateway, ask):
    budget(gateway, "grant", "carol", 10_000)
    budget(gateway, "target", "carol", 10)
    replies = [ask(script(LONG), "carol") for _ in range(5)]
    assert (replies[0].sys3["price"], replies[-1].sys3["price"]) == (0.005, 0.2)
    assert {reply.sys3["tokens"] for reply in replies} == {40}
    assert ask(script(LONG)).sys3["price"] == 0.005


@pytest.mark.parametrize(
    ("fault", "status", "charged"),
    [
        ({"status": 400}, 400, 0),
        ({"status": 401}, 502, 0),
        ({"status": 429}, 503, 0),
        ({"status": 500}, 502, 41),
        ({"raw": "<html>"}, 502, 41),
        ({"raw": '{"choices": [{"message": {"content": 5}}]}'}, 502, 41),
        ({"die_after": 2}, 502, 41),
    ],
)
def test_an_upstream_fault_is_charged_what_it_may_have_cost(gateway, ask, fault, status, charged):
    before = gateway.account("alice").spent
    with pytest.raises(openai.APIStatusError) as failed:
        ask(script(COT, **fault))
    account = gateway.account("alice")
    assert (failed.value.status_code, account.spent - before, account.reserved) == (status, charged, 0)


@pytest.mark.parametrize("fault", [{"no_usage": True}, {"claims": 10**9}, {"claims": -5}])
def test_a_missing_or_absurd_count_is_charged_the_reservation(ask, fault):
    assert ask(script(COT, **fault)).sys3["tokens"] == 41


def test_a_stream_that_breaks_ends_in_an_error_and_pays_for_what_came(gateway, ask):
    before = gateway.account("alice").spent
    with pytest.raises(openai.APIError, match="dropped"):
        list(ask(script(LONG, die_after=3, delay=0.01), stream=True))
    assert gateway.account("alice").spent == before + 3


def test_leaving_a_stream_stops_the_model(gateway, ask, upstream):
    before = upstream.generated
    with ask(script(LONG, delay=0.25), stream=True) as stream:
        id = next(stream).id
    gateway.settle()
    wait_for(lambda: not upstream.busy)
    *_, observe, reflect = gateway.steps(id)
    assert reflect["stop"] == "disconnected"
    assert 2 <= observe["charged"] <= upstream.generated - before < 40


@pytest.mark.parametrize("stream", [False, True])
def test_think_or_answer_returns_the_answer_that_later_samples_agree_on(ask, upstream, stream):
    messages = script("<mode:direct> Answer: 3", "so\nAnswer: 1,000", "thus\nAnswer: 1000")
    reply = ask(messages, sys3={"think_or_answer": True, "price": 0.0005}, stream=stream, seed=5)
    chunks = list(reply) if stream else [reply]
    text = text_of(chunks) if stream else reply.choices[0].message.content
    report = chunks[-1].sys3
    assert (text, report["mode"], report["stop_reason"]) == ("thus\nAnswer: 1000", "cot", "no_gain")
    seeds = [body["seed"] for body in upstream.bodies[-report["calls"] :]]
    assert len(set(seeds)) == report["calls"] >= 3


def test_a_failure_while_thinking_keeps_the_answer_so_far(ask):
    messages = script("<mode:cot> Answer: 3", status=503, faults_from=1)
    reply = ask(messages, sys3={"think_or_answer": True, "price": 0.0005})
    assert (reply.choices[0].message.content, reply.sys3["stop_reason"]) == ("Answer: 3", "upstream_error")


def test_models_health_and_metrics(gateway, ask):
    ask(script(COT))
    (model,) = gateway.client(KEYS["bob"]).models.list().data
    assert (model.id, model.sys3["modes"]) == ("trained", ["direct", "cot"])
    assert [gateway.get(path).status_code for path in ("/v1/models", "/health")] == [401, 200]
    metrics = gateway.get("/metrics").text
    assert 'sys3_answers_total{mode="cot",stop_reason="single_pass"}' in metrics
    assert "alice" not in metrics
    assert gateway.url.startswith("http://127.0.0.1:")
