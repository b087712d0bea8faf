"""The result of an export, and its text."""

from typing import TypedDict

from pipeline.config.export import ExportDtype, ExportFormat
from pipeline.serving.harness import TaskComparison, format_comparison
from pipeline.serving.rounding import Rounding
from pipeline.utils.logging import logger

# A warning is logged if the export's KL exceeds both this fraction of the base model's KL, and fp32's rounding error.
_MAX_KL_FRACTION = 0.1
_FP32_KL = 1e-6
_ADVICE = {
    "bf16": "Try --dtype fp16 (3 more bits at the same size) or fp32.",
    "fp16": "Try --dtype fp32.",
    "fp32": "The weights are exact, so llama.cpp computes this model differently. Try --format transformers.",
}


class ExportResult(TypedDict):
    """docs/export.md defines each key. None marks what could not be measured."""

    model: str
    base: str | None
    out: str
    format: ExportFormat
    dtype: ExportDtype
    rounding: Rounding
    rounding_kl: float
    kl: float | None
    base_kl: float | None
    token_count: int
    same_prompt_tokens: bool | None
    tasks: list[TaskComparison]


def format_measurements(result: ExportResult) -> list[str]:
    """Return lines of text. They contain no path, since the model card has them too."""
    weights = f"the {result['dtype']} weights ({result['rounding']} rounding)"
    kls = {"the base model": result["base_kl"], weights: result["rounding_kl"]}
    if result["format"] in ("gguf", "ollama"):
        kls["the GGUF file in llama-server"] = result["kl"]
    lines = [f"KL per token from the trained model, on {result['token_count']} sampled tokens:"]
    lines += [f"  {name}: {'not measured' if kl is None else f'{kl:.2g}'}" for name, kl in kls.items()]
    if result["same_prompt_tokens"]:
        lines.append("llama-server encodes the test conversations to the same tokens as training.")
    return lines + list(map(format_comparison, result["tasks"]))


def log_result(result: ExportResult, public: bool) -> None:
    for line in format_measurements(result):
        logger.info(line)
    kl = result["kl"] or result["rounding_kl"]
    base_kl = result["base_kl"]
    if base_kl and kl > max(_MAX_KL_FRACTION * base_kl, _FP32_KL):
        advice = _ADVICE[result["dtype"]]
        logger.warning(f"The export's KL is {kl / base_kl:.0%} of the change that training made. {advice}")
    if result["format"] == "hub":
        logger.info(f"Uploaded the {'public' if public else 'private'} repository {result['out']}.")
    else:
        logger.info(f"Wrote {result['out']}.")
