"""The interface of a stage, and the components that stages are built from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pipeline.artifacts.checkpoints import load_newest_checkpoint
from pipeline.artifacts.records import StageResults
from pipeline.config.schema import (
    FORMAT_KEY,
    SAMPLING_KEY,
    SYSTEM_PROMPT_KEY,
    THINKING_KEY,
    LoraSettings,
    PromptFormat,
    StageSettings,
)
from pipeline.config.scorers import TRAINED, ScorerSettings
from pipeline.data.chat import ChatTokenizer
from pipeline.data.corpus import Corpus
from pipeline.data.examples import EncodedPrompt, encode_prompts
from pipeline.data.records import Record
from pipeline.data.table import Table
from pipeline.distributed.context import DistributedContext
from pipeline.generation.completions import build_probe_completion
from pipeline.models.causal_lm import CausalLM
from pipeline.models.loading import load_config
from pipeline.models.provenance import PROVENANCE_CONFIG_KEY, Provenance, Role, assign_role, read_provenance
from pipeline.rewards.judges import Judge, parse_labeler_names
from pipeline.rewards.scorers import Scorer
from pipeline.training.loop import LoopSettings
from pipeline.utils.errors import UserError
from pipeline.utils.hashing import hash_value
from pipeline.utils.logging import suppress_logging
from pipeline.utils.model_identity import identify_model, pin_revision


class Stage(Protocol):
    """The constructor validates the settings and tokenizes the data, without the models of earlier stages."""

    steps: int
    input_models: list[str]

    @property
    def settings(self) -> StageSettings: ...

    def describe_plan(self) -> str: ...

    def get_inputs(self) -> dict[str, object]:
        """Return what determines the result besides `settings`, `steps` and the seed, once earlier stages are done."""

    def train_model(self, distributed: DistributedContext, loop: LoopSettings) -> StageResults:
        """Train or resume, and save the model to `loop.directory / "model"`."""

    def log_results(self, results: StageResults) -> None:
        """Also raise if later stages must not use the model."""


@dataclass(frozen=True)
class ModelPaths:
    base: str
    sft: str  # The starting model of the later stages, and the reference model. It is `base` if there is no SFT.
    reward: str
    pending: frozenset[str]  # The model directories that the current command has yet to write.

    def resolve_scorers(self, parts: Sequence[ScorerSettings] | None) -> list[ScorerSettings]:
        """Replace the name `trained` in `parts` with the path of the run's reward model."""
        return [
            part.model_copy(update={"model": self.reward}) if part.model == TRAINED else part for part in parts or ()
        ]


@dataclass(frozen=True)
class PolicySettings:
    """The tokenizer and the sampling settings of the policy, which are the same in every stage."""

    chat: ChatTokenizer
    max_length: int  # The lesser of the recipe's `max_length` and the policy's context length.
    max_new_tokens: int
    temperature: float

    def encode_prompts(self, records: Table[Record], origin: str) -> Table[EncodedPrompt]:
        """Tokenize `records`, truncated to leave `max_new_tokens` for a completion."""
        max_prompt_length = self.max_length - self.max_new_tokens
        if max_prompt_length <= 0:
            raise UserError(
                f"`ppo.max_new_tokens` ({self.max_new_tokens}) leaves no room for a prompt in {self.max_length} "
                "tokens, the lesser of `max_length` and the model's context length."
            )
        prompts = encode_prompts(records, self.chat, max_prompt_length, origin)
        prompts.reports[0].log_summary(max_prompt_length)
        return prompts

    def build_config_updates(self, start_model: str, provenance: Provenance) -> dict[str, object]:
        """Return the entries to add to the config of a model that is trained from `start_model`."""
        provenance = read_provenance(load_config(start_model)) | provenance
        return {
            SAMPLING_KEY: {"max_new_tokens": self.max_new_tokens, "temperature": self.temperature},
            FORMAT_KEY: self.chat.format,
            SYSTEM_PROMPT_KEY: self.chat.system_prompt,
            THINKING_KEY: self.chat.thinking or None,
            PROVENANCE_CONFIG_KEY: {key: role.value for key, role in provenance.items()},
        }


@dataclass(frozen=True)
class ScorerFactory:
    """Creates and checks rewards and judges. `records` or `prompts` are those that the scorer will be used on."""

    models: ModelPaths
    chat: ChatTokenizer
    distributed: DistributedContext
    run_directory: Path
    open_judge: Callable[[Sequence[ScorerSettings], Iterable[Record], PromptFormat, DistributedContext, Path], Judge]

    def create_scorer(self, parts: Sequence[ScorerSettings], records: Iterable[Record]) -> Scorer:
        parts = self.models.resolve_scorers(parts)
        return Scorer(parts, records, self.chat.format, self.distributed.compute, self.distributed.token_budget)

    def create_judge(self, parts: Sequence[ScorerSettings], records: Iterable[Record]) -> Judge:
        parts = self.models.resolve_scorers(parts)
        return self.open_judge(parts, records, self.chat.format, self.distributed, self.run_directory)

    def check_scorer(self, parts: Sequence[ScorerSettings], prompts: Sequence[EncodedPrompt], key: str) -> None:
        """Run the `parts` that already exist on one completion, so that a faulty one fails before any training."""
        existing = [part for part in self.models.resolve_scorers(parts) if part.model not in self.models.pending]
        if any(part.model == self.models.reward for part in existing) and not Path(self.models.reward).is_dir():
            raise UserError(
                f"`{key}` is the trained reward model, but there is none in {self.run_directory}. Train one with "
                f"`data.preferences` and `rlhf reward`, or set `{key}` to a classifier or a function."
            )
        try:
            judge = self.create_judge(existing, (prompt.record for prompt in prompts))
            judge.check_completion(build_probe_completion(prompts[0], self.chat))
        except UserError as error:
            prompts_name = "prompts" if key.startswith("ppo") else "test prompts"
            raise UserError(f"{key}, tried on the {prompts_name}: {error}") from error


def collect_labeler_provenance(corpus: Corpus) -> Provenance:
    names = (name for labeler in corpus.labeler_counts if labeler for name in parse_labeler_names(labeler))
    return assign_role(Role.LABELER, names)


def resumes_without_token_rows(lora: LoraSettings | None, loop: LoopSettings) -> bool:
    """Whether the stage has a LoRA checkpoint with no trained embedding rows. It then continues without any."""
    with suppress_logging():  # The training loop reports corrupt checkpoints.
        checkpoint = load_newest_checkpoint(loop.directory / "checkpoints", mmap=True) if lora else None
    return checkpoint is not None and not any("trainable_tokens" in name for name in checkpoint["learner"]["weights"])


def build_policy_metadata(
    start_model: str, policy: CausalLM, prefix: str, config_updates: dict[str, object]
) -> dict[str, object]:
    """Return what is needed to load a checkpoint as a language model. `prefix` begins the names of its weights."""
    return {
        "start": pin_revision(start_model),
        "fingerprint": hash_value(identify_model(start_model)),
        "lora": policy.lora and policy.lora.model_dump(),
        "token_ids": policy.token_ids,
        "vocab_size": policy.model.config.get_text_config().vocab_size,
        "prefix": prefix,
        "config": config_updates,
    }
