"""A comparison as text: its win rates, verdict, caveats and log output."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, cast

from pipeline.config.scorers import HUMAN_JUDGE
from pipeline.data.records import to_messages
from pipeline.evaluation.comparison import ComparisonResult, has_verdict
from pipeline.evaluation.summary import Comparison, WinRate
from pipeline.evaluation.training_overlap import TrainingOverlap
from pipeline.generation.text_metrics import TextMetrics, detect_collapse
from pipeline.models.provenance import Role
from pipeline.utils.logging import DIM, log_heading, logger, truncate_text
from reward_model.metrics import Estimate, format_rate

# The title and format specification of each column of the table of models, by its key in `ModelMetrics`.
MODEL_COLUMNS = {
    "reply_length": ("tokens", ".1f"),
    "characters": ("characters", ".0f"),
    "finished": ("finished", ".0%"),
    "repetition": ("repetition", ".0%"),
    "sameness": ("sameness", ".0%"),
    "kl": ("KL", "z.1f"),
    "bits_per_byte": ("bits per byte", ".3f"),
}

_LOGGED_PROMPT_COUNT = 3
# A length-controlled interval wider than this shows only that one model's completions are nearly always longer.
_MAX_INFORMATIVE_WIDTH = 0.6
# The conditions on length are excluded, because two healthy models can differ in length.
_COLLAPSE_CONDITIONS = ("repetition", "sameness", "empty", "unfinished")
_RELATIONS = {"better": "better than", "worse": "worse than", "inconclusive": "not significantly different from"}
_ROLE_DESCRIPTIONS = {
    Role.LABELER: "labeled the training preferences",
    Role.REWARD_MODEL_BASE: "is the base model of the reward model",
    Role.REWARD: "supplied the training reward",
    Role.CHECKPOINT_SELECTOR: "selected the checkpoint",
    Role.BEST_OF_N_SELECTOR: "selected the best-of-n completions",
}


@dataclass(frozen=True)
class VerdictContext:
    """What the verdict and caveats state besides the judge's results."""

    pairs: Collection[tuple[str, str]]  # The (model, baseline) comparisons that the verdict covers.
    leading_clauses: Sequence[str] = ()
    leading_caveats: Sequence[str] = ()
    overlaps: Mapping[str, TrainingOverlap] = field(default_factory=dict)


def _get_estimate(rate: WinRate) -> Estimate:
    """For a `rate` with at least one judged pair."""
    assert rate["win_rate"] is not None and rate["low"] is not None and rate["high"] is not None
    return Estimate(rate["win_rate"], rate["low"], rate["high"])


def format_win_rate(rate: WinRate, digits: int = 1) -> str:
    return "no verdict" if rate["win_rate"] is None else format_rate(*_get_estimate(rate), digits=digits)


def format_win_rates(comparison: Comparison) -> str:
    """Return the raw and the length-controlled win rate."""
    if not has_verdict(comparison):
        return f"no verdict, since the judge failed on {comparison['failures']} pairs"
    return f"{format_win_rate(comparison)}; length-controlled {format_win_rate(comparison['length_controlled'])}"


def format_judge(name: str, is_independent: bool) -> str:
    return name if is_independent else f"{name} (not independent)"


def format_metric(value: object, format_spec: str) -> str:
    return "n/a" if value is None else format(value, format_spec)


def classify_win_rate(rate: WinRate) -> Literal["better", "worse", "inconclusive"]:
    """Classify `rate` by whether its confidence interval excludes 50%."""
    estimate = _get_estimate(rate)
    if estimate.low > 0.5:
        return "better"
    return "worse" if estimate.high < 0.5 else "inconclusive"


def add_verdict(result: ComparisonResult, context: VerdictContext) -> None:
    """Set `verdict`, `caveats` and each model's `trained_prompts` in `result.summary`."""
    summary = result.summary
    comparisons = [entry for entry in summary["comparisons"] if (entry["model"], entry["baseline"]) in context.pairs]
    decided = list(filter(has_verdict, comparisons))
    clauses = [*context.leading_clauses, *_format_win_rate_clauses(result, decided)]
    if decided and result.judge.role:
        clauses[-1] += ", according to a judge that is not independent"
    if undecided := [result.format_pair(comparison) for comparison in comparisons if not has_verdict(comparison)]:
        failure = "judge failed on most pairs, so there is no verdict"
        clauses.append(f"the {failure} on {' or '.join(undecided)}" if clauses else f"The {failure}")

    caveats = [*context.leading_caveats, *_iter_judge_caveats(result)]
    for comparison in decided:
        caveats += [f"{result.format_pair(comparison)}: {text}." for text in _iter_pair_caveats(result, comparison)]
    if summary["distinct_prompts"] == 1:
        caveats.append("There is only one distinct prompt, so the results apply only to that prompt.")
    for name, overlap in context.overlaps.items():
        summary["models"][name]["trained_prompts"] = overlap.prompt_count
        if overlap.prompt_count:
            finding = f"{name} was trained on {overlap.prompt_count} of the {summary['distinct_prompts']} prompts"
            clauses.append(finding)
            caveats.append(f"{finding}, so its results may not generalize. Use prompts outside its training data.")
        if overlap.error:
            caveats.append(f"The prompts could not be checked against all training data of {name}: {overlap.error}")
    summary["verdict"] = f"{'; '.join(clauses)}."
    summary["caveats"] = caveats


def _format_win_rate_clauses(result: ComparisonResult, comparisons: Sequence[Comparison]) -> Iterator[str]:
    """Yield one clause per model."""
    names = result.display_names
    for model, group in groupby(comparisons, key=lambda comparison: comparison["model"]):
        phrases = []
        for comparison in group:
            relation = f"{_RELATIONS[classify_win_rate(comparison)]} {names[comparison['baseline']]}"
            phrases.append(f"{relation} with a win rate of {format_win_rate(comparison, digits=0)}")
        yield f"{names[model]} is {', and '.join(phrases)}"


def _iter_judge_caveats(result: ComparisonResult) -> Iterator[str]:
    judge = result.summary["judge"]
    if result.judge.role:
        role = _ROLE_DESCRIPTIONS[result.judge.role]
        yield f"The judge {role}, so it is biased toward the tuned model. Use an independent judge."
    if judge.get("order_decided", 0) > judge.get("pairs", 0) / 2:
        yield (
            f"The judge has position bias: on {judge['order_decided']} of {judge['pairs']} pairs it picked by "
            "position in both orders. Those pairs count as ties. Use a stronger judge."
        )
    if failure_count := sum(comparison["failures"] for comparison in result.summary["comparisons"]):
        yield f"The judge gave no verdict on {failure_count} pairs, which are excluded from the win rates."
    for cause, count in judge.get("failure_causes", {}).items():
        yield f"On {count} pairs, {cause}."
    if judge.get("truncated"):
        yield f"{judge['truncated']} completions exceeded the judge's input length, and were truncated for scoring."


def _iter_pair_caveats(result: ComparisonResult, comparison: Comparison) -> Iterator[str]:
    summary = result.summary
    if comparison["failures"] and comparison["judge"] != HUMAN_JUDGE:  # A model's failures are not a random sample.
        credit = comparison["wins"] + comparison["ties"] / 2
        total = comparison["prompts"] + comparison["failures"]
        yield (
            f"the win rate would be {credit / total:.0%} if the {comparison['failures']} unjudged pairs were losses, "
            f"and {(credit + comparison['failures']) / total:.0%} if they were wins"
        )
    controlled = comparison["length_controlled"]
    if classify_win_rate(comparison) not in ("inconclusive", classify_win_rate(controlled)):
        if _get_estimate(controlled).high - _get_estimate(controlled).low > _MAX_INFORMATIVE_WIDTH:
            yield "length bias cannot be ruled out, because length predicts nearly every outcome"
        else:
            yield f"length bias may explain the result. The length-controlled win rate is {format_win_rate(controlled)}"
    if comparison["ties"] > comparison["prompts"] / 2 and "order_decided" not in summary["judge"]:
        yield f"{comparison['ties']} of {comparison['prompts']} pairs are ties"
    metrics = cast(TextMetrics, summary["models"][comparison["model"]])
    baseline_metrics = cast(TextMetrics, summary["models"][comparison["baseline"]])
    descriptions = detect_collapse(metrics, baseline_metrics, summary["sampling"]["max_new_tokens"])
    yield from (text for condition, text in descriptions.items() if condition in _COLLAPSE_CONDITIONS)


def log_comparison(result: ComparisonResult) -> None:
    """Log sample completions, the table of models, the win rates, the verdict and the caveats."""
    summary = result.summary
    width = max(map(len, result.display_names.values()))
    labels = {name: display_name.rjust(width) for name, display_name in result.display_names.items()}
    for prompt_rows in zip(*(rows[:_LOGGED_PROMPT_COUNT] for rows in result.rows.values()), strict=True):
        for row in prompt_rows:
            prompt = truncate_text(to_messages(row["prompt"])[-1]["content"], 80)
            logger.info(f"  {labels[row['model']]}: {prompt} >>> {truncate_text(row['completion'])}", extra=DIM)

    log_heading("  ".join(["".rjust(width + 2), *(title.rjust(5) for title, _ in MODEL_COLUMNS.values())]))
    for name, metrics in summary["models"].items():
        cells = ["", labels[name]]
        for key, (title, format_spec) in MODEL_COLUMNS.items():
            cells.append(format_metric(metrics.get(key), format_spec).rjust(max(len(title), 5)))
        logger.info("  ".join(cells))

    log_heading(f"Judged by {format_judge(summary['judge']['name'], summary['judge']['independent'])}")
    for comparison in summary["comparisons"]:
        counts = f"won {comparison['wins']}, tied {comparison['ties']}, lost {comparison['losses']}"
        logger.info(f"  {result.format_pair(comparison)}: {format_win_rates(comparison)}; {counts}")
    if summary["ratings"]:
        ratings = (f"{result.display_names[row['model']]} {row['rating']:+z.0f}" for row in summary["ratings"])
        logger.info(f"  Bradley-Terry ratings, in Elo points: {', '.join(ratings)}")
    for entry in summary.get("rounds", ()):
        baseline = result.display_names[entry["baseline"]]
        logger.info(f"  Round {entry['round']}, {entry['labels']}: {format_win_rate(entry)} against {baseline}")
    for method in summary.get("methods", ()):
        cost = f"KL per sequence {method['kl'] or 0:z.1f} nats, training time {method['seconds']:.0f} s"
        logger.info(f"  {result.format_pair(method)}: {format_win_rate(method)}; {cost}")
    log_heading(summary["verdict"])
    for caveat in summary["caveats"]:
        logger.warning(caveat)
