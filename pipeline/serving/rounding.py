"""Round fp32 weights to 16 bits without losing a small update.

A 16-bit base model's weights are exactly representable, so rounding to nearest returns every weight that training
moved by less than half a step to its base value. Stochastic rounding keeps that update in expectation, but adds twice
the variance to a large update. The measured KL decides between them.
"""

import re
import shutil
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from pipeline.config.export import ExportDtype
from pipeline.models.loading import load_causal_lm
from pipeline.serving.divergence import ReferenceSample, measure_model_kl
from pipeline.serving.policy import TrainedPolicy
from pipeline.utils.errors import UserError

Rounding = Literal["nearest", "stochastic"]

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Rounding to nearest is accepted without an alternative if its KL is at most this fraction of the base model's.
_NEGLIGIBLE_KL_FRACTION = 0.01


class RoundedModel(NamedTuple):
    directory: Path
    rounding: Rounding
    kl: float


def save_rounded_model(
    policy: TrainedPolicy, dtype: ExportDtype, samples: list[ReferenceSample], base_kl: float | None, parent: Path
) -> RoundedModel:
    """Save into a new directory under `parent`. Stochastic rounding is used if it at least halves the KL."""

    def save_candidate(rounding: Rounding) -> RoundedModel:
        directory = parent / rounding
        policy.save_model(cast_weights(policy.load_model(), dtype, rounding), directory)
        return RoundedModel(directory, rounding, measure_model_kl(load_causal_lm(str(directory)), samples))

    nearest = save_candidate("nearest")
    if dtype == "fp32" or nearest.kl <= _NEGLIGIBLE_KL_FRACTION * (base_kl or 0):
        return nearest
    stochastic = save_candidate("stochastic")
    selected, rejected = (stochastic, nearest) if stochastic.kl < nearest.kl / 2 else (nearest, stochastic)
    shutil.rmtree(rejected.directory)
    return selected


def round_stochastically(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Round to one of the two adjacent values of `dtype`, with the probabilities that make the mean `values`."""
    nearest = values.to(dtype)
    error = values - nearest
    neighbor = nearest.nextafter(torch.full_like(nearest, torch.inf).where(error > 0, -torch.inf))
    probability = error / (neighbor.float() - nearest)
    return neighbor.where(torch.rand(values.shape, generator=generator) < probability, nearest)


def cast_weights(model: PreTrainedModel, dtype: ExportDtype, rounding: Rounding) -> PreTrainedModel:
    """Round `model` in place, except the tensors that transformers keeps in fp32 when it loads them."""
    target = _DTYPES[dtype]
    generator = torch.Generator().manual_seed(0)
    fp32_patterns = [*(model._keep_in_fp32_modules_strict or ())]
    fp32_patterns += (model._keep_in_fp32_modules or ()) if dtype == "fp16" else ()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.dtype != torch.float32 or any(re.search(pattern, name) for pattern in fp32_patterns):
            continue
        values = tensor.data
        tensor.data = values.to(target) if rounding == "nearest" else round_stochastically(values, target, generator)
        if (tensor.isinf() & values.isfinite()).any():
            raise UserError(f"{name} has values beyond the range of {dtype}. Pass --dtype bf16 or fp32.")
    _set_config_dtype(model.config, target)
    return model


def _set_config_dtype(config: PreTrainedConfig, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for section in vars(config).values():
        if isinstance(section, PreTrainedConfig):
            _set_config_dtype(section, dtype)
