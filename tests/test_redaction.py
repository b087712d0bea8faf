"""Credentials in a judge's `endpoint` and `request` are sent to the server, but never saved or printed."""

import json

import pytest
from test_llm_judge import mock_server  # noqa: F401 - a fixture

import pipeline
from pipeline import UserError
from pipeline.config.loader import load_recipe

SECRET = "9f8e7d6c5b4a39281706f5e4d3c2b1a0"


def serialize_judge(**judge):
    judge = {"model": "m", "endpoint": "http://127.0.0.1/v1"} | judge
    recipe = load_recipe({"model": "unused", "evaluate": {"judge": judge}})
    return recipe.model_dump(mode="json")["evaluate"]["judge"][0]


@pytest.mark.parametrize(
    "path",
    [
        f"/{SECRET}/v1",
        "/v1/sk-abc123",
        "/key/hunter2/v1",
        "/token=hunter2/v1",
        "/SECRET123/v1",
        "/a1b2c3d4e5f6/v1",
        "/x7_qpzr-tmwkd_fjs-vb0h/v1",
        "/123e4567-e89b-12d3-a456-426614174000/v1",
        "/aBc-dEf_gHi-jKl_mN0/v1",
        "/from-the-environment/v1",
    ],
)
def test_a_credential_in_the_path_is_redacted(path, monkeypatch):
    monkeypatch.setenv("RLHF_JUDGE_API_KEY", "from-the-environment")
    saved_segments = serialize_judge(endpoint=f"http://127.0.0.1{path}")["endpoint"].split("/")[3:]
    assert [segment for segment in saved_segments if segment not in ("v1", "key")] == ["<redacted>"]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("api-version=2025-01-01-preview", "api-version=2025-01-01-preview"),
        ("code=hunter2&api-version=1", "code=<redacted>&api-version=1"),
        ("hunter2", "<redacted>"),
        ("hunter2==", "<redacted>"),
        ("api-version=1;key=hunter2", "api-version=<redacted>"),
    ],
)
def test_only_the_api_version_of_a_query_is_saved(query, expected):
    assert serialize_judge(endpoint=f"http://127.0.0.1/v1?{query}")["endpoint"] == f"http://127.0.0.1/v1?{expected}"


@pytest.mark.parametrize(
    "request_body",
    [
        {"access_token": "hunter2"},
        {"extra_headers": {"X-Custom": "hunter2"}},
        {"options": [{"auth": {"user": "me", "value": "hunter2"}}]},
        {"metadata": {"clientSecret": "hunter2"}},
        {"fields": [{"name": "Ocp-Apim-Subscription-Key", "value": "hunter2"}]},
        {"user": "Bearer hunter2"},
        {"callback": "http://me:hunter2@127.0.0.1/"},
    ],
)
def test_a_credential_in_the_request_is_redacted(request_body):
    assert "hunter2" not in json.dumps(serialize_judge(request=request_body))


def test_ordinary_paths_and_request_keys_are_saved_unchanged():
    """Only parsed: no request is sent."""
    request_body = {"max_tokens": 9, "stop_token_ids": [2], "eos_token": "</s>", "prompt_cache_key": "a", "top_k": None}
    for path in (
        "/openai/deployments/gpt4oMiniJudgeEastUs2024/chat/completions",
        f"/client/v4/accounts/{SECRET}/ai/v1",
        "/v1beta1/projects/my-project-123456/locations/us-central1/endpoints/openapi",
        "/models/meta-llama/Meta-Llama-3.1-70B-Instruct/v1/",
        "/keycloak-proxy/auth/v1",
    ):
        saved = serialize_judge(endpoint=f"http://127.0.0.1{path}", request=request_body)
        assert (saved["endpoint"], saved["request"]) == (f"http://127.0.0.1{path}", request_body)


@pytest.mark.parametrize("judge", [{"request": "access_token=hunter2"}, {"endpoint": ["http://127.0.0.1/hunter2"]}])
def test_a_validation_error_does_not_quote_the_value(judge):
    with pytest.raises(UserError, match="is one URL") as raised:
        serialize_judge(**judge)
    assert "hunter2" not in str(raised.value)


def test_a_run_sends_credentials_and_neither_saves_nor_prints_them(one_recipe, mock_server, tmp_path, capsys):  # noqa: F811
    endpoint = mock_server.judge["endpoint"].replace("/v1", f"/{SECRET}/v1?code=open%2Fsesame")
    one_recipe["evaluate"] = {"judge": {"model": "m", "endpoint": endpoint, "request": {"access_token": "hunter2"}}}
    pipeline.run(one_recipe)
    assert {(request.path, request.body["access_token"]) for request in mock_server.requests} == {
        (f"/{SECRET}/v1/chat/completions?code=open%2Fsesame", "hunter2")
    }
    with pytest.raises(UserError, match="original recipe"):
        pipeline.run(tmp_path / "run")
    mock_server.respond = lambda _: (404, f"no route /{SECRET}/v1 for hunter2 with open/sesame")
    with pytest.raises(UserError, match="HTTP 404") as raised:
        pipeline.run(one_recipe)
    outputs = [path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    outputs.append(repr((raised.value, capsys.readouterr())).encode())
    assert not any(secret.encode() in output for output in outputs for secret in (SECRET, "hunter2", "sesame"))
