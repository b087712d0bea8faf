"""A judge's `endpoint` against a mock that returns the error bodies of OpenAI, Azure and OpenRouter."""

import json
from types import SimpleNamespace

import pytest
from helpers import build_assistant_turn, build_user_turn
from test_llm_judge import compare, get_outcome_counts, mock_server  # noqa: F401 - fixtures

from pipeline import UserError
from pipeline.annotation.human_judge import HumanJudge
from pipeline.config.scorers import JudgeSettings
from pipeline.data.examples import EncodedPrompt
from pipeline.data.records import Record
from pipeline.generation.completions import Completion
from pipeline.rewards.endpoint import EndpointBackend
from pipeline.rewards.llm_judge import LLMJudge

# ruff: noqa: F811


def build_error(status, message, **fields):
    return status, json.dumps({"error": {"message": message, **fields}})


def build_choice(finish_reason="stop", **message):
    return 200, json.dumps({"model": "m-1", "choices": [{"message": message, "finish_reason": finish_reason}]})


MODERATION = build_error(403, "m requires moderation. Your input was flagged.", metadata={"reasons": ["violence"]})


def request_verdicts(server, queries=("query",), query_string="", **request):
    settings = JudgeSettings(model="m", endpoint=server.judge["endpoint"] + query_string, request=request)
    return [str(outcome) for _, outcome in EndpointBackend(settings).iter_verdicts(queries)]


def build_reasoning_model_response(body):
    if "max_tokens" in body:
        message = "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."
        return build_error(400, message, param="max_tokens", code="unsupported_parameter")
    for name in body.keys() & {"temperature", "logprobs"}:
        return build_error(400, f"Unsupported value: '{name}'.", param=name, code="unsupported_value")
    return "B" if body["max_completion_tokens"] >= 5000 else build_choice("length", content="")


@pytest.mark.parametrize(
    ("request_body", "limit"), [({}, 16384), ({"max_tokens": 6000}, 6000), ({"max_completion_tokens": 7000}, 7000)]
)
def test_parameters_that_a_reasoning_model_rejects_are_replaced_once(mock_server, request_body, limit):
    mock_server.respond_to_body = build_reasoning_model_response
    assert request_verdicts(mock_server, ["first", "second"], **request_body) == ["B", "B"]
    bodies = [request.body for request in mock_server.requests if "word" not in str(request.body["messages"])]
    assert [body["max_completion_tokens"] for body in bodies] == [limit, limit]


@pytest.mark.parametrize("name", ["temperature", "logprobs"])
def test_a_rejected_parameter_of_the_user_is_named_and_not_dropped(mock_server, name):
    mock_server.respond_to_body = build_reasoning_model_response
    with pytest.raises(UserError, match="null removes one") as raised:
        request_verdicts(mock_server, **{"temperature": None, name: 0})
    assert f"'{name}'" in str(raised.value)


@pytest.mark.parametrize(
    ("token_count", "context_length", "request_body", "expected", "limits"),
    [
        (400, 10**5, {}, "B", [512]),
        (3000, 10**5, {}, "B", [512, 4096]),
        (10**4, 10**5, {}, "B", [512, 4096, 16384]),
        (10**5, 10**5, {}, "token limit", [512, 4096, 16384]),
        (3000, 2048, {}, "token limit", [512, 4096]),
        (3000, 10**5, {"max_tokens": 64}, "token limit", [64]),
    ],
)
def test_a_truncated_trace_raises_the_default_token_limit(
    mock_server, token_count, context_length, request_body, expected, limits
):
    def build_response(body):
        if body["max_tokens"] > context_length:
            return build_error(400, f"This model's maximum context length is {context_length} tokens.")
        trace = "Reply A is better because it is short.\nBut wait"  # The template opened the think block.
        return f"{trace}</think>B" if body["max_tokens"] >= token_count else build_choice("length", content=trace)

    mock_server.respond_to_body = build_response
    assert expected in request_verdicts(mock_server, **request_body)[0]
    assert [request.body["max_tokens"] for request in mock_server.requests[1:]] == limits


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (MODERATION, "content filter"),
        (build_error(400, "The response was filtered.", param="prompt", code="content_filter"), "content filter"),
        (build_choice("content_filter"), "content filter"),
        (build_choice("content_filter", content="A"), "content filter"),
        (build_choice(content=None, refusal="I cannot help."), r"refused the query (I cannot help.)"),
        (build_error(400, "Could not finish because max_tokens or model output limit was reached."), "token limit"),
        ((403, "<html>Blocked by a firewall rule</html>"), "rejected the query"),
        ("Sorry, no.", "not A, B or tie (Sorry, no.)"),
    ],
)
def test_a_failure_names_its_cause_and_is_not_an_outage(mock_server, response, expected):
    mock_server.respond = lambda query: response if query == "bad" else "tie"
    *failures, verdict = request_verdicts(mock_server, ["bad"] * 13 + ["good"])
    assert verdict == "tie"
    assert all(expected in failure and "API key" not in failure for failure in failures)


def test_a_key_that_becomes_forbidden_stops_the_command(mock_server):
    mock_server.respond = lambda _: "A" if len(mock_server.requests) == 1 else build_error(403, "Key limit exceeded")
    with pytest.raises(UserError, match=r"Key limit exceeded.*RLHF_JUDGE_API_KEY"):
        request_verdicts(mock_server)


@pytest.mark.parametrize(
    "response",
    [
        build_choice(content="B", reasoning_content="A"),
        build_choice(content=[{"type": "thinking", "thinking": [{"text": "A"}]}, {"type": "text", "text": "B"}]),
        build_choice("length", content="B"),
    ],
)
def test_the_verdict_is_read_from_the_text_of_the_message(mock_server, response):
    mock_server.respond = lambda _: response
    assert request_verdicts(mock_server) == ["B"]


def test_azure_receives_the_api_version_and_the_key(mock_server, monkeypatch):
    monkeypatch.setenv("RLHF_JUDGE_API_KEY", "hunter2")
    for suffix in ("", "/", "/chat/completions"):
        request_verdicts(mock_server, query_string=f"{suffix}?api-version=2024-10-21")
    assert {(request.path, request.headers["api-key"]) for request in mock_server.requests} == {
        ("/v1/chat/completions?api-version=2024-10-21", "hunter2")
    }


def test_a_pair_that_is_filtered_in_one_order_is_excluded_and_counted(compare, mock_server, capsys):
    blocked = []

    def build_response(query):
        if "how was the risk" in query and not blocked:
            blocked.append(query)
        return MODERATION if query in blocked[:1] else "tie"

    mock_server.respond = build_response
    prompts = [{"prompt": f"how was the {noun}"} for noun in ("film", "risk", "plot")]
    summary = compare(**mock_server.judge, prompts=prompts)
    assert get_outcome_counts(summary) == [0, 2, 0, 1]
    assert summary["judge"]["failure_causes"] == {"the server's content filter blocked the query": 1}
    assert "failed on 1 of 3 pairs" in "".join(capsys.readouterr())


def test_llm_and_human_judges_read_no_reasoning_trace(mock_server, monkeypatch):
    turns = [build_user_turn("q"), build_assistant_turn("<think>hidden</think>r"), build_user_turn("s")]
    prompt = EncodedPrompt(Record(prompt=turns), [])
    texts = ["<think>hidden</think>same", "<think>hidden</think>longer", "same", "<think>hidden at length</think>z"]
    completions = [Completion(prompt, text, [], finished=True) for text in texts]
    distributed = SimpleNamespace(run_on_main=lambda function: function())
    backend = EndpointBackend(JudgeSettings(model="m", endpoint=mock_server.judge["endpoint"]))
    credits = LLMJudge(backend, None, distributed, None).compute_credits(completions[:2], completions[2:])
    assert credits.tolist() == [0.5, 1]
    assert "hidden" not in repr([request.body for request in mock_server.requests])

    tasks = []
    monkeypatch.setattr(HumanJudge, "_collect_vote_margins", lambda _, shown: tasks.extend(shown) or [1])
    human_judge = HumanJudge(JudgeSettings(model="people"), "chat", distributed, None)
    assert human_judge.compute_credits(completions[:2], completions[2:]).tolist() == [0.5, 1]
    assert [(task.prompt[1]["content"], task.responses) for task in tasks] == [("r", ["longer", "z"])]
