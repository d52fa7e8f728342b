import asyncio
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from email.utils import formatdate

import pytest
from chat_server import STALL, Response, chat_server, completion, error

from sys3.config.engine import EngineSettings
from sys3.core.modes import Mode
from sys3.core.settings import validate
from sys3.engines import http
from sys3.errors import UserError
from sys3.rollout.drivers import Order, roll_out, roll_out_in_waves
from sys3.rollout.machine import Rollout
from sys3.types import Author, Failure, FinishReason, Problem, Request, Segment, Trajectory

STOP, LENGTH = FinishReason.STOP, FinishReason.LENGTH
CHAT = [{"role": "user", "content": "2 + 3"}]
ASK = Request(CHAT, 100)
KEY = "sk-not-a-real-key"
FIRST_WAIT_SECONDS = http.FIRST_WAIT_SECONDS


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    monkeypatch.setattr(http, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.delenv("SYS3_SOLVER_MODEL", raising=False)
    monkeypatch.chdir(tmp_path)


def generate(url, *requests, **keys):
    with closing(http.HttpEngine(EngineSettings(model_name_or_path="m", base_url=url, **keys))) as engine:
        return engine.generate(requests)


def test_the_price_the_prefix_and_a_seed_per_sample_reach_the_server():
    request = Request(
        CHAT, 9, 2, {"price": 0.01}, Trajectory((Segment("<mode:cot>", 1, author=Author.FORCED),)), seed=40
    )
    with chat_server(lambda body: completion(str(body["seed"]))) as server:
        assert generate(server.url, request, top_k=5) == [[Segment("40", 5, STOP), Segment("41", 5, STOP)]]
    assert min(server.calls, key=lambda body: body["seed"]) == {
        "model": "m",
        "messages": [*CHAT, {"role": "assistant", "content": "<mode:cot>"}],
        "max_tokens": 9,
        "temperature": 0.7,
        "top_p": 1.0,
        "top_k": 5,
        "seed": 40,
        "chat_template_kwargs": {"price": 0.01},
        "continue_final_message": True,
        "add_generation_prompt": False,
    }


def test_top_k_is_turned_off_by_name_or_the_models_own_would_apply():
    with chat_server() as server:
        generate(server.url, ASK)
    assert server.calls[0]["top_k"] == -1


def test_a_dotenv_file_gives_the_url_the_key_and_the_model(tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    with chat_server() as server:
        lines = [
            "\ufeffOPENAI_API_KEY=from-file",
            f"OPENAI_BASE_URL={server.url}",
            "SYS3_SOLVER_MODEL=solver",
        ]
        (tmp_path / ".env").write_text("\r\n".join(lines), encoding="utf-8")
        with closing(http.HttpEngine(EngineSettings())) as engine:
            engine.generate([ASK])
    assert (server.authorizations, server.calls[0]["model"]) == ({"Bearer from-file"}, "solver")


def thinking(content, reasoning, finish_reason):
    response = completion(content, 50, finish_reason)
    response.body["choices"][0]["message"]["reasoning_content"] = reasoning
    return response


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (completion("5", sys3={"mode": "cot"}), Segment("<mode:cot>5", 5, STOP)),
        (completion("5", 101), Segment("5", 101, LENGTH)),
        (completion(None, 100, "length"), Segment("", 100, LENGTH)),
        (completion("5 \ud83d"), Segment("5 ?", 5, STOP)),
        (thinking("5", "hmm", "stop"), Segment("<think>hmm</think>5", 50, STOP)),
        (thinking(None, "It is 5", "stop"), Segment("It is 5", 50, STOP)),
        (thinking(None, "hmm", "length"), Segment("<think>hmm", 50, LENGTH)),
        *(
            (completion("5", usage=usage), Segment("5", 42, STOP))
            for usage in [
                {"completion_tokens": 42, "completion_tokens_details": {"reasoning_tokens": 40}},
                {"completion_tokens": 2, "completion_tokens_details": {"reasoning_tokens": 40}},
                {"completion_tokens": 2, "prompt_tokens": 8, "total_tokens": 50},
            ]
        ),
    ],
)
def test_replies(response, expected):
    with chat_server(lambda body: response) as server:
        assert generate(server.url, ASK) == [[expected]]


@pytest.mark.parametrize(
    ("response", "reason", "calls"),
    [
        (completion("5", usage=None), "no usage", 1),
        (completion(None), "no content", 1),
        (completion("", 5, "content_filter"), "content_filter", 1),
        (Response({"choices": ["5"]}), "not a chat completion", 1),
        (error(400, f"too long for {KEY}"), "too long for ***", 1),
        (Response(b"<html>"), "not JSON", 3),
        (Response({"error": "overloaded"}), "overloaded", 3),
        (error(503), "503", 3),
    ],
)
def test_a_failure_is_named_and_retried_only_if_that_can_help(response, reason, calls):
    with chat_server(lambda body: response) as server:
        [result] = generate(server.url, ASK, max_retries=2)
    assert isinstance(result, Failure)
    assert reason in result.reason
    assert len(server.calls) == calls


def test_a_stall_ends_at_the_timeout():
    with chat_server(lambda body: STALL) as server:
        [result] = generate(server.url, ASK, max_retries=0, request_timeout=0.05)
    assert "request_timeout" in result.reason


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (error(401, f"Incorrect API key: {KEY}"), "Check OPENAI_API_KEY"),
        (error(404), "model name 'm'"),
        (error(429, "quota", code="insufficient_quota"), "quota"),
        (error(429, headers={"Retry-After": "86400"}), "86,400 s"),
        (error(400, "Unrecognized request argument supplied: chat_template_kwargs"), "plain_api: true"),
        (error(400, "Use 'max_completion_tokens' instead"), "max_tokens_field"),
    ],
)
def test_an_error_that_no_retry_cures_stops_at_once(response, message):
    with chat_server(lambda body: response) as server, pytest.raises(UserError, match=message) as raised:
        generate(server.url, *[ASK] * 50, max_concurrency=2)
    assert len(server.calls) <= 2
    assert KEY not in str(raised.value)


def test_a_wrong_key_does_not_wait_for_calls_in_flight():
    with chat_server() as server, pytest.raises(UserError, match="refused the API key"):
        server.respond = lambda body: error(401) if body["seed"] else STALL
        generate(server.url, Request(CHAT, 9, n=2, seed=0))


def test_a_port_where_nothing_listens_is_named():
    with socket.socket() as reserved, pytest.raises(UserError, match="cannot connect"):
        reserved.bind(("127.0.0.1", 0))
        generate(f"http://127.0.0.1:{reserved.getsockname()[1]}/v1", ASK)


@pytest.mark.parametrize("header", ["seconds", "date"])
def test_no_retry_comes_before_retry_after(header):
    arrivals, earliest = [], []

    def respond(body):
        arrivals.append(now := time.time())
        earliest.append(now + 0.2 if header == "seconds" else int(now) + 1)
        value = "0.2" if header == "seconds" else formatdate(earliest[0], usegmt=True)
        return completion("5") if arrivals[1:] else error(429, headers={"Retry-After": value})

    with chat_server(respond) as server:
        assert generate(server.url, ASK) == [[Segment("5", 5, STOP)]]
    assert arrivals[1] >= earliest[0] - 0.005


def test_calls_in_flight_reach_max_concurrency_and_never_pass_it():
    places, full = threading.Semaphore(3), threading.Barrier(3)

    def respond(body):
        if not places.acquire(blocking=False):
            return error(400, "too many")
        full.wait(30)
        places.release()
        return completion("5")

    with chat_server(respond) as server:
        assert len(generate(server.url, Request(CHAT, 9, n=12), max_concurrency=3)[0]) == 12


def test_plain_api_sends_openais_fields_only_and_drops_nothing_that_matters():
    keys = {
        "plain_api": True,
        "max_tokens_field": "max_completion_tokens",
        "extra_body": {"temperature": None},
    }
    with chat_server() as server:
        generate(server.url, Request(CHAT, 9, template_kwargs={"enable_thinking": False}), **keys)
        for needed in ({"enable_thinking": True}, {"price": 0.0}):
            with pytest.raises(UserError, match="plain_api"):
                generate(server.url, Request(CHAT, 9, template_kwargs=needed), **keys)
    assert server.calls == [{"model": "m", "messages": CHAT, "max_completion_tokens": 9, "top_p": 1.0}]


@pytest.mark.parametrize(
    "url", ["http://me:secret@localhost/v1", "http://localhost/v1?key=secret", "localhost:1"]
)
def test_an_unusable_url_is_refused_without_being_shown(url):
    with pytest.raises(UserError, match="base_url") as raised:
        validate(EngineSettings, {"base_url": url})
    assert "secret" not in str(raised.value)


def test_the_default_retries_outlast_a_restart_of_five_minutes(monkeypatch, capsys):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(http, "FIRST_WAIT_SECONDS", FIRST_WAIT_SECONDS)
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    with chat_server(lambda body: completion("5") if sum(waits) > 300 else error(503)) as server:
        assert generate(server.url, ASK) == [[Segment("5", 5, STOP)]]
    assert capsys.readouterr().err.count("Waiting for it") == 1


def orders_of(number):
    return [
        Order([Rollout.instructed(Problem(str(number), f"{number} + 1", ""), Mode(name="cot", max_tokens=9))])
    ]


def waves(server, count, **keys):
    with closing(
        http.HttpEngine(EngineSettings(model_name_or_path="m", base_url=server.url, **keys))
    ) as engine:
        yield from roll_out_in_waves(engine, range(count), orders_of, at_once=4)


def asked(body):
    return int(body["messages"][-1]["content"].split()[0])


def test_one_long_reply_holds_no_other_problem_up():
    last_was_asked = threading.Event()

    def respond(body):
        if asked(body) == 19:
            last_was_asked.set()
        return completion("1" if asked(body) or last_was_asked.wait(30) else "held up")

    with chat_server(respond) as server:
        replies = [traces[0][0].text for wave in waves(server, 20) for _, (traces,) in wave]
    assert replies == ["1"] * 20


def test_refusals_wait_for_a_reply_and_a_server_that_refuses_everything_gets_one_batch():
    with chat_server(lambda body: error(400) if asked(body) else completion("1")) as server:
        first, *_ = waves(server, 20)
    assert 0 in dict(first)
    with chat_server(lambda body: error(400)) as server, closing(waves(server, 300)) as refused:
        assert len(next(refused)) == len(server.calls) == 4


def test_a_spent_quota_ends_one_batch_with_its_replies_and_refuses_the_next():
    orders = [order for number in range(8) for order in orders_of(number)]
    with chat_server(lambda body: completion("1") if asked(body) < 6 else error(402)) as server:
        settings = EngineSettings(model_name_or_path="m", base_url=server.url, max_concurrency=1)
        with closing(http.HttpEngine(settings)) as engine:
            assert [isinstance(each, Failure) for each in roll_out(engine, orders)] == [False] * 6 + [
                True
            ] * 2
            with pytest.raises(UserError, match="Finished work is kept"):
                roll_out(engine, orders)


def test_generate_keeps_the_replies_before_a_spent_quota_and_refuses_the_next_batch():
    requests = [Request([{"role": "user", "content": f"{number} + 1"}], 9) for number in range(4)]
    with chat_server(lambda body: completion("1") if asked(body) < 2 else error(402)) as server:
        settings = EngineSettings(model_name_or_path="m", base_url=server.url, max_concurrency=1)
        with closing(http.HttpEngine(settings)) as engine:
            assert [isinstance(each, Failure) for each in engine.generate(requests)] == [
                False,
                False,
                True,
                True,
            ]
            with pytest.raises(UserError, match="Finished work is kept"):
                engine.generate(requests)


def test_threads_that_share_an_engine_each_get_their_own_replies():
    with chat_server(lambda body: completion(str(asked(body)))) as server:
        settings = EngineSettings(model_name_or_path="m", base_url=server.url)
        with closing(http.HttpEngine(settings)) as engine, ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda number: roll_out(engine, orders_of(number)), range(20)))
    assert [reply.text for (((reply,),),) in results] == list(map(str, range(20)))


def test_the_replies_before_a_spent_quota_are_kept():
    kept = []
    with (
        chat_server(lambda body: completion("1") if asked(body) < 6 else error(402)) as server,
        pytest.raises(UserError, match="Finished work is kept"),
    ):
        for wave in waves(server, 40, max_concurrency=1):
            kept += [number for number, (result,) in wave if not isinstance(result, Failure)]
    assert sorted(kept) == list(range(6))
