"""The settings of `accelerate launch`. Each one is either applied or rejected, never ignored."""

import os
from dataclasses import dataclass

from pipeline.models.precision import Precision
from pipeline.utils.errors import UserError

_PRECISIONS: dict[str, Precision] = {"": "auto", "no": "fp32", "bf16": "bf16"}

# The supported values of each launcher option. An option with no supported value must be omitted.
_SUPPORTED_VALUES = {
    "mixed_precision": ["bf16", "no"],
    "gradient_accumulation_steps": ["1"],
    "dynamo_backend": ["no"],
    "use_deepspeed": ["false"],
    "use_megatron_lm": ["false"],
    "use_parallelism_config": ["false"],
}
_SUPPORTED_FSDP_VALUES = {
    "fsdp_version": ["2"],
    "fsdp_reshard_after_forward": ["true", "false"],
    "fsdp_offload_params": ["false"],
    "fsdp_cpu_ram_efficient_loading": ["false"],
    "fsdp_activation_checkpointing_offload": ["false"],
    "fsdp_auto_wrap_policy": ["TRANSFORMER_BASED_WRAP"],
    "fsdp_state_dict_type": ["FULL_STATE_DICT"],
    "fsdp_forward_prefetch": ["false"],
    "fsdp_backward_prefetch": ["NO_PREFETCH"],
    "fsdp_transformer_cls_to_wrap": [],
    "fsdp_ignored_modules": [],
}


@dataclass(frozen=True)
class LaunchSettings:
    precision: Precision
    is_sharded: bool
    reshard_after_forward: bool
    activation_checkpointing: bool


def _get_option(option: str, default: str = "") -> str:
    """Read the environment variable through which the launcher passes `option`."""
    return os.environ.get(option.upper() if option.startswith("fsdp_") else f"ACCELERATE_{option.upper()}", default)


def read_launch_settings() -> LaunchSettings:
    is_sharded = _get_option("use_fsdp").lower() == "true"
    problems = []
    for option, supported in (_SUPPORTED_VALUES | (_SUPPORTED_FSDP_VALUES if is_sharded else {})).items():
        value = _get_option(option)
        if value and value.lower() not in map(str.lower, supported):
            advice = f"use {' or '.join(supported)}" if supported else "omit it"
            problems.append(f"{option} {value} ({advice})")
    if problems:
        raise UserError(f"These launcher settings are not supported: {'; '.join(problems)}.")
    return LaunchSettings(
        _PRECISIONS[_get_option("mixed_precision").lower()],
        is_sharded,
        _get_option("fsdp_reshard_after_forward", "true").lower() == "true",
        is_sharded and _get_option("fsdp_activation_checkpointing").lower() == "true",
    )
