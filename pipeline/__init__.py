"""RLHF for small language models: supervised fine-tuning, a reward model, then PPO."""

from pipeline.api import (
    annotate,
    chat,
    check_data,
    compare,
    convert_data,
    dpo,
    export,
    export_labels,
    generate,
    import_labels,
    label_stats,
    ppo,
    reward,
    run,
    score,
    sft,
)
from pipeline.config.bundled import init
from pipeline.utils.errors import UserError

__all__ = [
    "UserError",
    "annotate",
    "chat",
    "check_data",
    "compare",
    "convert_data",
    "dpo",
    "export",
    "export_labels",
    "generate",
    "import_labels",
    "init",
    "label_stats",
    "ppo",
    "reward",
    "run",
    "score",
    "sft",
]
