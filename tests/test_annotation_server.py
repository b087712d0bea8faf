"""The annotation page in a real browser, human evaluation, and the server's request validation."""

import json
import os
import re
import signal
import threading
import time
from contextlib import contextmanager

import httpx2
import pytest
from forked import CLI_SCRIPT, ForkedProcess
from helpers import list_records
from playwright.sync_api import expect

import pipeline
from pipeline import UserError
from pipeline.annotation import human_judge, server
from pipeline.annotation.queue import AnnotationQueue
from pipeline.config.schema import AnnotateSettings
from pipeline.data.label_store import LabelStore
from pipeline.data.labels import AnnotationTask
from pipeline.utils import logging

XSS_PAYLOAD = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"
URL_PATTERN = re.compile(r"http://\S+")


@contextmanager
def spawn_server(recipe_path, port=0):
    """Run `rlhf annotate`, and yield its process and URL."""
    process = ForkedProcess(CLI_SCRIPT, "annotate", recipe_path, "--port", port)
    try:
        while not (match := URL_PATTERN.search(process.read_output())):
            assert process.poll() is None, process.read_output()
            time.sleep(0.05)
        yield process, match[0]
    finally:
        process.kill()
        process.communicate()


@pytest.fixture
def page(browser):
    context = browser.new_context()
    expect.set_options(timeout=60_000)
    yield context.new_page()
    context.close()


def start_session(page, url, annotator):
    page.goto(url)
    page.fill("#name", annotator)
    page.keyboard.press("Enter")


def get_responses(page):
    expect(page.locator(".response").first).to_be_visible()
    return page.locator(".response .content").all_text_contents()


def send_keys(page, *keys, label_count):
    """Press `keys`, wait until the page shows `label_count`, and return the responses that were displayed before."""
    responses = get_responses(page)
    for key in keys:
        page.keyboard.press(key)
    expect(page.locator("#progress")).to_contain_text(re.compile(f"^{label_count} of"))
    return responses


@pytest.mark.slow
def test_keyboard_labeling_with_undo_and_reload_then_export_and_training(page, one_recipe, tmp_path):
    del one_recipe["data"]["preferences"]
    one_recipe["data"]["held_out"] = 0
    one_recipe["annotate"] = {"replies": 3, "guidelines": "Prefer praise."}
    recipe_path = tmp_path / "recipe.yaml"
    recipe_path.write_text(json.dumps(one_recipe))
    with spawn_server(recipe_path) as (process, url):
        start_session(page, url, "ann")
        expect(page.locator("#guidelines")).to_contain_text("Prefer praise.")
        expected = [(send_keys(page, "Digit2", "Enter", label_count=1), [2, 1, 2])]
        expected += [(send_keys(page, "Digit3", "Shift+Digit1", "Enter", label_count=2), [1, 2, 1])]
        undone_responses = send_keys(page, "Digit1", "Enter", label_count=3)
        page.reload()
        send_keys(page, "u", label_count=2)
        assert get_responses(page) == undone_responses
        expected += [(send_keys(page, "Digit3", "Digit2", "Enter", label_count=3), [3, 2, 1])]
        page.keyboard.press("s")
        expect(page.locator("#status")).to_have_text("Skipped.")
        expected += [(send_keys(page, "b", "Enter", label_count=4), [1, 1, 1])]
        page.keyboard.press("w")
        page.keyboard.type("lovely 1")
        expected += [(["lovely 1", *send_keys(page, "Control+Enter", label_count=5)], [1, 2, 2, 2])]
        page.reload()
        send_keys(page, "u", label_count=4)
        expect(page.locator("#written")).to_have_value("lovely 1")
        page.evaluate("localStorage.annotator = 'the name in another tab'")
        send_keys(page, "Enter", label_count=5)
        os.kill(process.pid, signal.SIGINT)
        output, _ = process.communicate(30)
        assert process.returncode == 0, output

    pipeline.export_labels(recipe_path, tmp_path / "labels.jsonl")
    records = list_records(tmp_path / "labels.jsonl")
    assert [dict(zip(record.responses, record.ranks, strict=True)) for record in records] == [
        dict(zip(responses, ranks, strict=True)) for responses, ranks in expected
    ]
    assert [(record.annotator, record.all_bad) for record in records] == [("ann", index == 3) for index in range(5)]
    plan = pipeline.run(recipe_path, dry_run=True)["plan"]
    assert "on 5 rankings" in plan["reward"] and "on 65 demonstrations" in plan["sft"]
    assert pipeline.run(recipe_path)["stages"]["reward"]["labels"]["preferences"] == 5


def test_page_escapes_html_and_retries_label_until_server_restarts(page, tmp_path):
    rows = [{"prompt": XSS_PAYLOAD, "responses": [XSS_PAYLOAD, "b"]}, {"prompt": "q", "responses": ["c", "d"]}]
    recipe = {"model": "unused", "output_dir": "run", "data": {"replies": rows}}
    recipe_path = tmp_path / "recipe.yaml"
    recipe_path.write_text(json.dumps(recipe | {"annotate": {"guidelines": XSS_PAYLOAD}}))
    with spawn_server(recipe_path) as (_, url):
        start_session(page, url, XSS_PAYLOAD[:80])
        assert XSS_PAYLOAD in send_keys(page, "Digit1", "Enter", label_count=1)
        page.keyboard.press("i")
        expect(page.locator("#stats")).to_contain_text(XSS_PAYLOAD[:80])
        assert page.title() == "Label responses" and page.locator("img").count() == 0
    send_keys(page, "Digit1", "Enter", label_count=1)
    expect(page.locator("#status")).to_contain_text("Not saved yet")
    with spawn_server(recipe_path, httpx2.URL(url).port):
        expect(page.get_by_text("The queue is empty")).to_be_visible()
    assert pipeline.label_stats(recipe_path)["labels"] == 2


def submit_votes_for_longer_responses(url):
    view = httpx2.post(f"{url}api/next", json={"annotator": "ann"}).json()
    while task := view["task"]:
        lengths = list(map(len, task["responses"]))
        ranks = [1 if length == max(lengths) else 2 for length in lengths]
        submission = {"id": task["id"], "annotator": "ann", "task": task["id"], "ranks": ranks}
        view = httpx2.post(f"{url}api/label", json=submission).json()


def test_human_judge_matches_equivalent_function_and_reuses_votes(models, data, tmp_path, monkeypatch):
    voter_threads = []

    def start_voter_on_url(message, **_):
        if match := URL_PATTERN.search(message):
            voter_threads.append(threading.Thread(target=submit_votes_for_longer_responses, args=[match[0]]))
            voter_threads[-1].start()

    monkeypatch.setattr(logging.logger, "info", start_voter_on_url)
    monkeypatch.setattr(human_judge, "_UNDO_GRACE_SECONDS", 0.1)

    def count_outcomes(**judge_options):
        paths = [models[name] for name in ("gpt2", "neox", "llama")]
        summary = pipeline.compare(
            *paths, prompts=data["test_prompts"], max_new_tokens=8, out=tmp_path, **judge_options
        )
        return [(comparison["wins"], comparison["ties"], comparison["losses"]) for comparison in summary["comparisons"]]

    expected = count_outcomes(judge=lambda completions: list(map(len, completions)))
    for _ in range(2):
        assert count_outcomes(judge="people", port=0) == expected
    assert len(voter_threads) == 1
    assert not (tmp_path / "labels.db").exists()


@contextmanager
def serve_one_task(directory):
    """Yield the server's URL, a valid submission, and the store."""
    task = AnnotationTask("a secret", ["a", "b"])
    with LabelStore(directory / "labels.db", create=True) as store, server.open_listener("127.0.0.1", 0) as listener:
        store.add_tasks([task])
        with server.serve_queue(AnnotationQueue(store, AnnotateSettings(), "chat", 1), listener) as url:
            yield url, {"id": "1", "annotator": "ann", "task": task.id, "ranks": [1, 2]}, store


def test_cross_origin_and_invalid_requests_are_rejected_and_store_nothing(tmp_path):
    with serve_one_task(tmp_path) as (url, submission, store), httpx2.Client(base_url=url) as client:
        lone_surrogate_body = json.dumps(submission | {"written": "\ud800"})
        cases = [
            (403, {"headers": {"Host": "rebound.example"}}),
            (403, {"headers": {"Host": "localhost.rebound.example:80"}}),
            (403, {"headers": {"Origin": "http://other.example"}}),
            (403, {"headers": {"Origin": "http://127.0.0.1:1"}}),
            (403, {"headers": {"Origin": "null"}}),
            (403, {"headers": {"Sec-Fetch-Site": "same-site"}}),
            (415, {"headers": {"Content-Type": "text/plain"}}),
            (413, {"json": submission | {"written": "x" * 140_000}}),
            (413, {"json": None, "content": iter([b"{}"])}),
            (422, {"json": submission | {"ranks": [1]}}),
            (422, {"json": submission | {"ranks": [0, 1]}}),
            (422, {"json": submission | {"task": "absent"}}),
            (422, {"json": submission | {"annotator": " "}}),
            (422, {"json": None, "content": lone_surrogate_body, "headers": {"Content-Type": "application/json"}}),
        ]
        for expected_status, options in cases:
            assert client.post("api/label", **{"json": submission} | options).status_code == expected_status, options
        assert client.get("", headers={"Host": "rebound.example"}).status_code == 403
        assert store.list_votes() == []
        assert "frame-ancestors 'none'" in client.get("").headers["Content-Security-Policy"]
        assert client.post("api/label", json=submission, headers={"Origin": url.rstrip("/")}).json()["label_count"] == 1


def test_token_is_generated_for_non_loopback_host_and_is_enforced(page, tmp_path, monkeypatch):
    assert server._resolve_token("0.0.0.0")
    monkeypatch.setenv(server.TOKEN_VARIABLE, "short")
    with pytest.raises(UserError, match="16 or more"), serve_one_task(tmp_path):
        pass
    monkeypatch.setenv(server.TOKEN_VARIABLE, "a-token/of#some%length")
    with serve_one_task(tmp_path) as (url, submission, _):
        base_url = url.split("#")[0]
        assert httpx2.get(f"{base_url}api/stats").status_code == 401
        response = httpx2.post(f"{base_url}api/label", json=submission, headers={"Authorization": "Bearer wrong"})
        assert response.status_code == 401
        start_session(page, url, "ann")
        send_keys(page, "Digit1", "Enter", label_count=1)
        assert page.url == base_url


def test_port_in_use_fails_before_any_file_is_written(one_recipe, tmp_path):
    with server.open_listener("127.0.0.1", 0) as listener, pytest.raises(UserError, match="--port"):
        pipeline.annotate(one_recipe, port=listener.getsockname()[1])
    assert not (tmp_path / "run").exists()
