"""Sample each model on the same prompts, and measure its KL and bits per byte. One model is in memory at a time."""

import gc
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import torch

from pipeline.data.encoding import TokenSequence
from pipeline.data.records import Demonstration, Record
from pipeline.distributed.context import DistributedContext
from pipeline.evaluation.model_spec import ModelSpec
from pipeline.evaluation.sampling import ModelSampler, MultiModelEncoder, SamplingConfig
from pipeline.generation.completions import Completion
from pipeline.models.causal_lm import get_sequence_shape
from pipeline.rewards.best_of_n import BestOfNSelector, compute_kl_bound
from pipeline.utils.hashing import hash_value
from pipeline.utils.model_identity import hash_model_weights
from pipeline.utils.progress import track_progress
from pipeline.utils.seeds import SeedStream


@dataclass
class ModelOutputs:
    path: str
    completions: list[Completion]
    bits_per_byte: float | None
    kl: float | None = None  # Per sequence, from the reference model.


def _sum_logprobs(sampler: ModelSampler, sequences: Sequence[TokenSequence], temperature: float) -> list[float]:
    sum_batch = partial(sampler.model.sum_logprobs, temperature=temperature)
    return sampler.distributed.map_batches(sum_batch, sequences, get_sequence_shape)


def _compute_bits_per_byte(sampler: ModelSampler, demonstrations: Sequence[tuple[TokenSequence, int]]) -> float | None:
    if not demonstrations:
        return None
    sequences, byte_counts = zip(*demonstrations, strict=True)
    return -sum(_sum_logprobs(sampler, sequences, temperature=1.0)) / math.log(2) / sum(byte_counts)


class GenerationEvaluator:
    """The constructor encodes the prompts and demonstrations, so invalid input fails before any weights are loaded."""

    def __init__(
        self,
        specs: Sequence[ModelSpec],
        prompts: Sequence[Record],
        demonstrations: Sequence[Demonstration],
        sampling: SamplingConfig,
        selector: BestOfNSelector | None = None,
        reference: ModelSpec | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        """`reference` is one of `specs`, by default the first. `aliases` maps a model to one with equal weights."""
        self.specs = {spec.name: spec for spec in specs}
        self.encoder = MultiModelEncoder(specs, sampling)
        self.prompts = self.encoder.encode_prompts(prompts)
        self.demonstrations = self.encoder.encode_demonstrations(demonstrations)
        self.sampling = sampling
        self.selector = selector
        self.reference = reference or specs[0]
        self.aliases = aliases or {}

    def evaluate_models(self, distributed: DistributedContext) -> dict[str, ModelOutputs]:
        """Evaluate the reference model last, since KL needs its log-probabilities of the other models' completions.

        Identical models share their completions, so that a model cannot beat itself by sampling noise.
        """
        canonical_names = self._find_canonical_names()
        names = sorted(dict.fromkeys(canonical_names.values()), key=lambda name: name == self.reference.name)
        outputs: dict[str, ModelOutputs] = {}
        policy_logprobs: dict[str, float] = {}
        with track_progress("sampling", len(names)) as advance_progress:
            for name in names:
                spec = self.specs[name]
                sampler = ModelSampler(spec, self.encoder, distributed)
                # Shared random numbers would correlate two models' completions, and overstate a small difference.
                stream = (SeedStream.COMPARISON, list(self.specs).index(name), 0)
                completions = sampler.sample_completions(self.prompts[name], stream, self.selector)
                bits_per_byte = _compute_bits_per_byte(sampler, self.demonstrations[name])
                outputs[name] = ModelOutputs(spec.path, completions, bits_per_byte)
                if spec is self.reference:
                    outputs[name].kl = 0.0
                    for policy, logprob in policy_logprobs.items():
                        outputs[policy].kl = logprob - self._average_logprobs(sampler, outputs[policy].completions)
                elif spec.best_of > 1 and spec.path == self.reference.path and self.reference.best_of == 1:
                    outputs[name].kl = compute_kl_bound(spec.best_of)
                elif spec.best_of == 1 and self._can_estimate_kl(name, completions):
                    policy_logprobs[name] = self._average_sampled_logprobs(sampler, completions)
                del sampler
                gc.collect()
                torch.cuda.empty_cache()
                advance_progress(name)
        return {name: replace(outputs[canonical_names[name]], path=spec.path) for name, spec in self.specs.items()}

    def _find_canonical_names(self) -> dict[str, str]:
        """Map each model to the first with the same weights, prompt tokens and `best_of`, or to the reference."""
        keys = {}
        for name, spec in self.specs.items():
            weights_key = hash_model_weights(spec.path) if spec.path == spec.base_path else spec.path
            keys[name] = (weights_key, hash_value([prompt.ids for prompt in self.prompts[name]]), spec.best_of)
        names_by_key = {keys[name]: name for name in [*reversed(keys), self.reference.name]}
        return {name: names_by_key[keys[self.aliases.get(name, name)]] for name in keys}

    def _can_estimate_kl(self, name: str, completions: Sequence[Completion]) -> bool:
        chats = self.encoder.chats
        vocab_size = self.reference.config.get_text_config().vocab_size
        return (
            self.reference.best_of == 1
            and self.sampling.temperature > 0
            and chats[name].tokenizer.get_vocab() == chats[self.reference.name].tokenizer.get_vocab()
            and all(max(completion.ids) < vocab_size for completion in completions)
        )

    def _average_sampled_logprobs(self, sampler: ModelSampler, completions: Sequence[Completion]) -> float:
        """Like `_average_logprobs`, for completions of `sampler`. Postprocessing can remove `logprobs`."""
        if all(completion.logprobs for completion in completions):
            return fmean(sum(completion.logprobs) for completion in completions)
        return self._average_logprobs(sampler, completions)

    def _average_logprobs(self, sampler: ModelSampler, completions: Sequence[Completion]) -> float:
        """Return the mean log-probability of `completions` under `sampler.model`, given its own prompt tokens."""
        pairs = zip(self.prompts[sampler.spec.name], completions, strict=True)
        sequences = [TokenSequence.from_prompt_completion(prompt.ids, completion.ids) for prompt, completion in pairs]
        return fmean(_sum_logprobs(sampler, sequences, self.sampling.temperature))
