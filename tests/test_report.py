"""report.html, in a real browser."""

import json

import pytest
import tiny

import pipeline
from pipeline.artifacts.run_directory import RunDirectory
from pipeline.evaluation.comparison import ComparisonResult
from pipeline.evaluation.report.page import render_report

MARKUP = "</div><script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\"> {{ 7 * 7 }}"


def read_rows(path):
    rows = RunDirectory(path).read_jsonl("replies.jsonl")
    return {name: [row for row in rows if row["model"] == name] for name in ("base", "sft", "ppo")}


@pytest.fixture(scope="module")
def run(models, data, tmp_path_factory):
    """A run's report, and a copy with markup in one completion, one prompt and the judge's name."""
    directory = RunDirectory(tmp_path_factory.mktemp("report") / "run")
    overrides = {"evaluate.judge": models["scalar"], "data.held_out": 0.25, "ppo.reward": ["trained", tiny.count_good]}
    overrides |= {"data.test_prompts": [{"prompt": f"how was show {number}"} for number in range(25)]}
    summary = pipeline.run(tiny.build_recipe(models["gpt2"], data, directory.path), overrides | {"ppo.max_steps": 6})
    rows = read_rows(directory.path)
    rows["base"][0]["completion"] = MARKUP
    rows["ppo"][-1]["prompt"] = MARKUP
    summary["judge"]["name"] = MARKUP
    result = ComparisonResult(summary, rows, judge=None, display_names={"base": "base", "sft": "SFT", "ppo": "PPO"})
    (directory.path / "markup.html").write_text(render_report(result, directory), encoding="utf-8")
    return directory.path


@pytest.fixture
def page(browser):
    context = browser.new_context(offline=True)
    yield context.new_page()
    context.close()


@pytest.mark.parametrize("width", [1280, 360])
def test_the_report_opens_offline_with_the_verdict_first(page, run, width):
    problems = []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
    page.set_viewport_size({"width": width, "height": 800})
    page.goto((run / "report.html").as_uri())

    assert page.inner_text("body").startswith(json.loads((run / "summary.json").read_text())["verdict"])
    charts = page.eval_on_selector_all("img", "images => images.filter(i => i.naturalWidth).map(i => i.alt)")
    expected = ["Reward against KL", "Judge against KL", "Score", "Loss", "Calibration", "Length bias"]
    assert {f"Chart: {title}" for title in expected} <= set(charts)
    assert page.evaluate("document.documentElement.scrollWidth") <= width and not problems


def test_a_script_tag_in_a_completion_is_rendered_as_text(page, run):
    page.goto((run / "markup.html").as_uri())
    page.fill("#query", "<SCRIPT>")
    assert page.locator(".example:visible .text").all_inner_texts().count(MARKUP) == 2
    assert page.title() == "PPO against SFT"
    assert page.locator("script").count() == 1
    assert page.locator("img[onerror]").count() == 0


def test_completions_are_searchable_and_sorted_by_worst_loss(page, run):
    page.goto((run / "report.html").as_uri())
    visible = page.locator(".example:visible")
    rows = read_rows(run)
    gaps = {ppo["prompt"]: ppo["score"] - sft["score"] for sft, ppo in zip(rows["sft"], rows["ppo"], strict=True)}
    assert visible.count() == 10 and gaps[visible.first.locator("header .text").inner_text()] == min(gaps.values())
    page.click("#more")
    assert visible.count() == 25
    page.fill("#query", "was show 2")
    assert visible.count() == 6
    page.select_option("#outcome", "loss")
    assert visible.count() == sum(gap < 0 for prompt, gap in gaps.items() if "show 2" in prompt)
