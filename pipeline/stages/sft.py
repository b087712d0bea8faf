"""Supervised fine-tuning on the completion tokens of demonstrations."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from pipeline.artifacts.records import StageResults
from pipeline.config.schema import StageSettings
from pipeline.data.corpus import Corpus, describe_sources
from pipeline.data.encoding import TokenSequence
from pipeline.data.examples import encode_demonstrations
from pipeline.data.records import Demonstration
from pipeline.distributed.context import DistributedContext
from pipeline.models.causal_lm import CausalLM, CompletionBatch, get_sequence_shape
from pipeline.stages.base import (
    PolicySettings,
    build_policy_metadata,
    collect_labeler_provenance,
    resumes_without_token_rows,
)
from pipeline.stages.supervised import SupervisedStage
from pipeline.training.fsdp import create_optimizer
from pipeline.training.loop import LoopSettings, run_training_loop
from pipeline.training.optimization import LossSums, LossTerm, Metrics
from pipeline.training.validation import SupervisedValidation
from pipeline.utils.errors import UserError
from pipeline.utils.logging import logger


def _count_completion_tokens(sequences: Iterable[TokenSequence]) -> int:
    return sum(sequence.completion_length for sequence in sequences)


def build_lm_loss(model: CausalLM, batch: list[TokenSequence], weight: float | None = None) -> LossTerm[TokenSequence]:
    """Return the cross-entropy per completion token. With `weight`, it is scaled, and also logged as `lm_loss`."""

    def compute_sums(sequences: list[TokenSequence]) -> LossSums:
        logprobs, _ = model(CompletionBatch.from_sequences(sequences, model.device))
        total = -logprobs.sum()
        return {"loss": total} if weight is None else {"loss": weight * total, "lm_loss": total}

    return LossTerm(batch, compute_sums, get_sequence_shape, _count_completion_tokens(batch))


class SftStage(SupervisedStage[TokenSequence]):
    example_name = "demonstrations"

    def __init__(self, settings: StageSettings, corpus: Corpus, policy: PolicySettings, start_model: str) -> None:
        if not corpus.demonstrations:
            raise UserError("SFT needs `data.demonstrations`, or `data.preferences` with outright winners.")
        self.corpus = corpus
        self.policy = policy
        origin = describe_sources(corpus.data.demonstrations, corpus.data.preferences)
        sequences = encode_demonstrations(corpus.demonstrations, policy.chat, policy.max_length, origin)
        sequences.reports[0].log_summary(policy.max_length)
        if policy.chat.format == "chat" and not any(record.prompt for record in corpus.demonstrations):
            logger.warning(f"{origin} has no prompts, so each text completes an empty user turn. Try format=text.")
        super().__init__(settings, start_model, sequences, corpus.data)

    def list_validation_records(self) -> list[Demonstration]:
        records = self.corpus.demonstrations
        return list(records[np.isin(records.keys[:, 2], self.validation.keys[:, 2])])

    def train_model(self, distributed: DistributedContext, loop: LoopSettings) -> StageResults:
        lora = self.settings.lora
        examples = [] if resumes_without_token_rows(lora, loop) else self.examples
        training_ids = (sequence.ids for sequence in examples)
        model = CausalLM(self.start_model, self.policy.chat, distributed.compute, lora, training_ids=training_ids)
        optimizer = create_optimizer(distributed, model, self.settings.max_grad_norm)
        provenance = {} if self.corpus.data.demonstrations else collect_labeler_provenance(self.corpus)
        config_updates = self.policy.build_config_updates(self.start_model, provenance)

        def train_batch(batch: list[TokenSequence]) -> Metrics:
            return optimizer.run_update(build_lm_loss(model, batch)) | {"reply_tokens": _count_completion_tokens(batch)}

        def validate_model() -> SupervisedValidation:
            sequences = list(self.validation)
            total = -sum(distributed.map_batches(model.sum_logprobs, sequences, get_sequence_shape))
            return {"held_out_loss": total / _count_completion_tokens(sequences)} if sequences else {}

        validator = self.create_validator(model, validate_model, distributed.is_main)
        initial_result = validator.results[0] = validate_model()
        task = self.build_task(train_batch, validator, loop.seed)
        metadata = build_policy_metadata(self.start_model, model, "model.", config_updates)
        run_training_loop(optimizer, replace(task, policy_metadata=metadata), loop)
        weights = validator.get_selected_weights()
        distributed.run_on_main(lambda: model.save_model(loop.directory / "model", config_updates, weights))
        return {
            "step": validator.selected_step,
            "held_out_loss": validator.results[validator.selected_step].get("held_out_loss"),
            "held_out_loss_before": initial_result.get("held_out_loss"),
        }

    def log_results(self, results: StageResults) -> None:
        initial_loss = results["held_out_loss_before"]
        loss = results["held_out_loss"]
        if loss is None or initial_loss is None:
            logger.info("There are no validation demonstrations, so there is no validation loss.")
            return
        self.log_selected_step(results)
        logger.info(f"Validation loss {loss:.3f} per token, from {initial_loss:.3f} before training.")
        if loss > initial_loss:
            logger.warning("SFT raised the validation loss. Lower `sft.learning_rate` or `sft.epochs`.")
