"""The settings of `compare`, `generate` and `chat`."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveInt

from pipeline.config.schema import BEST_OF_N_PATTERN, CommonSettings, Sources
from pipeline.config.scorers import Judges, Scorers, Section
from pipeline.utils.errors import UserError


class ModelSettings(Section):
    """A model argument. `name` is its name in the output, and `model` is its path or Hub name."""

    name: str
    model: Annotated[str, Field(min_length=1)]
    best_of: Annotated[int, Field(ge=1, le=999)] = 1


class SamplingSettings(CommonSettings):
    models: list[ModelSettings]
    reward: Scorers | None = None
    max_new_tokens: PositiveInt | None = None
    temperature: NonNegativeFloat | None = None


class GenerateSettings(SamplingSettings):
    prompts: Sources


class CompareSettings(GenerateSettings):
    judge: Judges
    out: Path
    demonstrations: Sources | None = None
    max_prompts: PositiveInt = 500


def parse_best_of(text: str) -> int:
    """Return the N of `best-of-N`."""
    match = BEST_OF_N_PATTERN.fullmatch(text)
    if not match:
        raise UserError(f"In best-of-N, N must be from 1 to 999: got {text}.")
    return int(match[1])


def parse_model_argument(argument: str | Path, best_of: int = 1) -> dict[str, str | int]:
    """Parse `MODEL` or `best-of-N:MODEL` into the fields of `ModelSettings`. A `best_of` other than 1 overrides N."""
    name = str(argument)
    prefix, colon, model = name.partition(":")
    if colon and prefix.startswith("best-of-"):
        return {"name": name, "model": model, "best_of": parse_best_of(prefix) if best_of == 1 else best_of}
    return {"name": name, "model": name, "best_of": best_of}
