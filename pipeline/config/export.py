"""The settings of `export`."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveInt, field_validator

from pipeline.config.paths import resolve_paths, resolve_sources
from pipeline.config.schema import Sources
from pipeline.config.scorers import Section
from pipeline.config.validation import validate_settings
from pipeline.utils.errors import UserError

ExportDtype = Literal["bf16", "fp16", "fp32"]
ExportFormat = Literal["transformers", "gguf", "ollama", "hub"]


class ExportSettings(Section):
    model: Annotated[str, Field(min_length=1)]
    out: Annotated[str, Field(min_length=1)]
    format: ExportFormat
    dtype: ExportDtype | None = None
    base: str | None = None
    prompts: Sources | None = None
    llama_cpp: Path | None = None
    public: bool = False
    tasks: list[str] = Field(default_factory=list)
    limit: PositiveInt | None = None

    @property
    def is_single_file(self) -> bool:
        return Path(self.out).suffix == ".gguf"

    @field_validator("tasks", mode="before")
    @classmethod
    def _parse_tasks(cls, value: object) -> object:
        tasks = str(value).split(",") if isinstance(value, str | Path) else value
        return [str(task).strip() for task in tasks] if isinstance(tasks, list | tuple) else tasks


def load_export_settings(model: str | Path, out: str | Path, **options: object) -> ExportSettings:
    """None selects an option's default."""
    format = "gguf" if Path(out).suffix == ".gguf" else "transformers"
    tree: dict[str, object] = {"model": model, "out": str(out), "format": format}
    tree["llama_cpp"] = os.environ.get("LLAMA_CPP_DIR") or None
    tree |= {key: value for key, value in options.items() if value is not None}
    for key in tree.keys() & {"model", "base"}:
        tree[key] = resolve_paths(tree[key], Path.cwd(), "model")
    if "prompts" in tree:
        tree["prompts"] = resolve_sources(tree["prompts"], Path.cwd())
    settings = validate_settings(ExportSettings, tree)
    if settings.is_single_file and settings.format != "gguf":
        raise UserError(f"{out} names a GGUF file, but the {settings.format} format is not a single file.")
    if settings.public and settings.format != "hub":
        raise UserError("--public applies only to --format hub.")
    if settings.limit and not settings.tasks:
        raise UserError("--limit applies only to --tasks.")
    return settings
