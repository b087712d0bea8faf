"""The report's charts. Each is embedded as an SVG image, so its text cannot run as script or be parsed as HTML."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

JsonObject = Mapping[str, Any]
Rows = Sequence[JsonObject]

_BLUE = "#2563a8"
_ORANGE = "#d9822b"
_RED = "#c0392b"
_GRAY = "#8a919c"
_MAX_POINTS = 400
_KL_LABEL = "KL per sequence (nats)"
_POLICY_CURVES = {
    "score": ("Score", "The reward before penalties."),
    "kl": ("KL", "KL per sequence from the reference model, in nats."),
    "reply_length": ("Completion length", "In tokens."),
    "finished": ("Finished fraction", "Completions that stop before the token limit."),
}

CHART_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GRAY,
    "legend.frameon": False,
    "text.parse_math": False,
    "text.usetex": False,
}
"""The matplotlib settings that must be active while a `plot_` function runs."""


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    data_url: str


def _create_axes(x_label: str, is_percentage: bool = False) -> Axes:
    axes = Figure(figsize=(3.7, 2.5)).add_axes((0.14, 0.18, 0.83, 0.71), xlabel=x_label)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=x_label == "step"))
    axes.yaxis.set_major_locator(MaxNLocator(5))
    if is_percentage:
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return axes


def _render_chart(axes: Axes, title: str, caption: str) -> Chart:
    label_count = len(axes.get_legend_handles_labels()[0])
    if label_count > 1:
        axes.set_position((0.14, 0.18, 0.83, 0.71 - 0.07 * ((label_count - 1) // 3)))
        axes.legend(fontsize=8, ncols=3, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0, columnspacing=1)
    svg = io.BytesIO()
    axes.figure.canvas.print_figure(svg, format="svg", metadata={"Date": None, "Creator": None})
    return Chart(title, caption, "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode())


def _get_column(rows: Rows, key: str) -> list[float]:
    return [math.nan if row[key] is None else row[key] for row in rows]


def _average_windows(values: list[float]) -> list[float]:
    """Downsample `values` to at most `_MAX_POINTS` means of consecutive values, ignoring NaN."""
    size = math.ceil(len(values) / _MAX_POINTS)
    windows = (values[start : start + size] for start in range(0, len(values), size))
    return [fmean([value for value in window if not math.isnan(value)] or [math.nan]) for window in windows]


def _plot_points(axes: Axes, rows: Rows, x_key: str, y_key: str, style: str, color: str, label: str) -> None:
    if rows:
        axes.plot(_get_column(rows, x_key), _get_column(rows, y_key), style, color=color, ms=4, lw=0.8, label=label)


def _plot_training_metric(axes: Axes, steps: Rows, key: str) -> None:
    columns = (_average_windows(_get_column(steps, name)) for name in ("step", key))
    axes.plot(*columns, color=_BLUE, linewidth=1.2, marker="." if len(steps) < 10 else "", label="training")


def _plot_win_rates(axes: Axes, rows: Rows, x_key: str, style: str, color: str | None, label: str) -> None:
    below = [max(0, row["win_rate"] - row["low"]) for row in rows]
    above = [max(0, row["high"] - row["win_rate"]) for row in rows]
    x_values = _get_column(rows, x_key)
    win_rates = _get_column(rows, "win_rate")
    axes.errorbar(x_values, win_rates, [below, above], fmt=style, color=color, ms=4, lw=0.8, label=label)


def _mark_selected_step(axes: Axes, rows: Rows, key: str, selected_step: int) -> None:
    for row in rows:
        if row["step"] == selected_step and row[key] is not None:
            axes.plot(row["kl"], row[key], "o", ms=11, markerfacecolor="none", color="black", label="selected")


def plot_loss(steps: Rows, selected_step: int | None) -> Chart:
    axes = _create_axes("step")
    _plot_training_metric(axes, steps, "loss")
    validations = [step for step in steps if "held_out_loss" in step]
    _plot_points(axes, validations, "step", "held_out_loss", "o-", _ORANGE, "validation")
    if selected_step is not None:
        axes.axvline(selected_step, color=_GRAY, linestyle=":", label="selected")
    return _render_chart(axes, "Loss", "A validation loss far above the training loss indicates overfitting.")


def plot_policy_curves(steps: Rows, validations: Rows, selected_step: int) -> list[Chart]:
    charts = []
    for key, (title, caption) in _POLICY_CURVES.items():
        axes = _create_axes("step", is_percentage=key == "finished")
        if key in steps[0]:
            _plot_training_metric(axes, steps, key)
        _plot_points(axes, validations, "step", key, "o", _ORANGE, "validation")
        if key == "finished":
            axes.set_ylim(0, 1.05)
        axes.axvline(selected_step, color=_GRAY, linestyle=":", label="selected")
        charts.append(_render_chart(axes, title, caption))
    return charts


def plot_reward_against_kl(validations: Rows, selected_step: int) -> Chart:
    axes = _create_axes(_KL_LABEL)
    _plot_points(axes, validations, "kl", "score", "o-", _BLUE, "validation")
    if stopped := [validation for validation in validations if validation["alarms"]]:
        columns = (_get_column(stopped, key) for key in ("kl", "score"))
        axes.plot(*columns, "X", color=_RED, ms=9, label="stop condition")
    _mark_selected_step(axes, validations, "score", selected_step)
    return _render_chart(axes, "Reward against KL", "On the validation prompts. The line follows the step order.")


def plot_judge_against_kl(checkpoints: Rows, judge: str, selected_step: int) -> Chart:
    axes = _create_axes(_KL_LABEL, is_percentage=True)
    _plot_win_rates(axes, checkpoints, "kl", "o-", _ORANGE, label="")
    axes.plot(0, 0.5, "o", color=_GRAY, ms=4)
    axes.axhline(0.5, color=_GRAY, linestyle=":")
    _mark_selected_step(axes, checkpoints, "win_rate", selected_step)
    caption = f"Win rate against step 0, judged by {judge}. A decline while the reward rises indicates reward hacking."
    return _render_chart(axes, "Judge against KL", caption)


def plot_methods(methods: Rows, display_names: Mapping[str, str]) -> list[Chart]:
    kl_axes = _create_axes(_KL_LABEL, is_percentage=True)
    time_axes = _create_axes("training time (s)", is_percentage=True)
    for method in methods:
        _plot_win_rates(kl_axes, [method], "kl", "o", None, display_names[method["model"]])
        _plot_win_rates(time_axes, [method], "seconds", "o", None, display_names[method["model"]])
    return [
        _render_chart(kl_axes, "Win rate against KL", "Top left is best. The KL of best-of-n is an upper bound."),
        _render_chart(time_axes, "Win rate against time", "Best-of-n has no training, but n times the inference cost."),
    ]


def plot_calibration(diagnostics: JsonObject) -> Chart:
    bins = diagnostics["calibration"]
    pair_counts = _get_column(bins, "pairs")
    axes = _create_axes("confidence", is_percentage=True)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.plot([0.5, 1], [0.5, 1], color=_GRAY, linestyle=":")
    sizes = [15 + 200 * pair_count / sum(pair_counts) for pair_count in pair_counts]
    axes.scatter(_get_column(bins, "confidence"), _get_column(bins, "accuracy"), sizes, color=_BLUE)
    caption = f"Expected calibration error: {diagnostics['calibration_error']:.1%}. Marker size shows the pair count."
    return _render_chart(axes, "Calibration", caption)


def plot_length_bias(diagnostics: JsonObject) -> Chart:
    """Each pair is ordered with the longer response first, so a preference for length appears above the zero line."""
    gaps = list(zip(diagnostics["length_gaps"], diagnostics["score_gaps"], strict=True))[:_MAX_POINTS]
    axes = _create_axes("length difference (characters)")
    for sign, color, label in ((1, _BLUE, "longer won"), (-1, _ORANGE, "shorter won")):
        points = [(sign * length, sign * score) for length, score in gaps if sign * length > 0]
        axes.plot([x for x, _ in points], [y for _, y in points], ".", color=color, ms=4, alpha=0.6, label=label)
    axes.axhline(0, color=_GRAY, linestyle=":")
    caption = "The longer response's score minus the shorter one's, on validation pairs."
    if diagnostics["length_correlation"] is not None:
        caption += f" Correlation with length: {diagnostics['length_correlation']:+.2f}."
    return _render_chart(axes, "Length bias", caption)
