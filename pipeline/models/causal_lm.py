"""A causal language model: the log-probabilities of completions, and saving the trained model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from pipeline.config.schema import LoraSettings
from pipeline.data.batching import SequenceShape, pad_right
from pipeline.data.chat import ChatTokenizer
from pipeline.data.encoding import TokenSequence
from pipeline.models.base import BaseNetwork
from pipeline.models.kernels.linear import ChunkedLinear, prepack_weights
from pipeline.models.loading import load_causal_lm, load_config
from pipeline.models.logprobs import compute_token_logprobs
from pipeline.models.packing import PackedBatch
from pipeline.models.precision import CenteredHead, ComputeSettings, compute_head_center, precast_weights
from pipeline.models.saving import BASE_DTYPE_KEY, read_base_dtype, save_language_model
from pipeline.models.trainable_tokens import list_token_layers
from pipeline.models.vocabulary import extend_embeddings, find_added_tokens, list_missing_tokens
from pipeline.utils.atomic_io import write_atomically


class CompletionBatch(NamedTuple):
    """Rows are right-padded. A causal model's real tokens cannot attend to that padding, so there is no mask."""

    inputs: Tensor  # [batch, length]
    loss_mask: Tensor  # [batch, length], True where the next token is a completion token
    targets: Tensor  # [completion tokens], in row-major order
    packed: PackedBatch  # `inputs`, packed

    @classmethod
    def from_sequences(cls, sequences: Sequence[TokenSequence], device: torch.device) -> "CompletionBatch":
        ids = pad_right([sequence.ids for sequence in sequences], 0, device)
        completion_mask = pad_right([sequence.completion_mask for sequence in sequences], False, device)
        packed = PackedBatch.from_rows([sequence.ids[:-1] for sequence in sequences], device)
        return cls(ids[:, :-1], completion_mask[:, 1:], ids[completion_mask], packed)

    def build_inputs(self, network: BaseNetwork) -> tuple[dict[str, object], Tensor]:
        """The arguments of `network.model`, and the flat indices of the positions that predict completion tokens."""
        if self.inputs.shape[1] > network.max_packed_length:
            inputs = {"input_ids": self.inputs, "use_cache": False}
            return inputs, self.loss_mask.flatten().nonzero()[:, 0]
        return self.packed.build_inputs(), self.packed.unpack_indices[self.loss_mask]

    def compute_hidden_states(self, network: BaseNetwork) -> Tensor:
        """The last hidden states that predict completion tokens. [completion tokens, hidden]"""
        inputs, indices = self.build_inputs(network)
        with network.enable_autocast():
            return network.model.base_model(**inputs).last_hidden_state.flatten(0, 1)[indices]


def get_sequence_shape(sequence: TokenSequence, max_packed_length: float = 0) -> SequenceShape:
    prefix_length = sequence.completion_mask.index(True) if len(sequence.ids) <= max_packed_length else 0
    return SequenceShape(1, len(sequence.ids), tuple(sequence.ids[:prefix_length]))


class CausalLM(BaseNetwork):
    def __init__(
        self,
        source: str | Callable[[], PreTrainedModel],
        chat: ChatTokenizer,
        compute: ComputeSettings,
        lora: LoraSettings | None = None,
        frozen: bool = False,
        training_ids: Iterable[Sequence[int]] = (),
    ) -> None:
        """`source` is a Hub name, a directory, or a function that loads the model.

        The added tokens in `training_ids` get embedding rows if they have none, which are trained even under LoRA.
        """
        get_token_ids = cache(lambda: find_added_tokens(chat.tokenizer, training_ids))

        def load_model() -> tuple[PreTrainedModel, tuple[()]]:
            model = source() if callable(source) else load_causal_lm(source)
            missing_ids = list_missing_tokens(model.config, chat.tokenizer)
            # An unused token changes no shape. Gemma 3 1B ships with one that has no row.
            if missing_ids and any(token_id in missing_ids for token_id in get_token_ids()):
                extend_embeddings(model, chat.tokenizer)
            return model, ()

        super().__init__(load_model, chat.tokenizer, compute, lora, frozen, get_token_ids() if lora else ())
        self.chat = chat
        self._install_head()

    def _install_head(self) -> None:
        token_layers = list_token_layers(self.model.get_output_embeddings())
        head = token_layers[0].base_layer if token_layers else self.model.get_output_embeddings()
        self.hidden_size = head.in_features
        center = compute_head_center(self.model) if self.bf16 else None
        if self.compute.uses_cpu_kernels:
            head = ChunkedLinear(head, self.compute_dtype, center)
        elif center is not None:
            head = CenteredHead(head, center)
        if token_layers:
            token_layers[0].base_layer = head
        else:
            self.model.set_output_embeddings(head)

    def forward(
        self, batch: CompletionBatch, temperature: float = 1.0, with_hidden: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Log-probabilities [completion tokens], and if `with_hidden` the hidden states [completion tokens, hidden]."""
        logits, hidden = self.compute_logits(batch, with_hidden)
        return compute_token_logprobs(logits, batch.targets, temperature), hidden

    def compute_logits(self, batch: CompletionBatch, with_hidden: bool = False) -> tuple[Tensor, Tensor | None]:
        """Like `forward`, with logits in place of log-probabilities. [completion tokens, vocabulary]"""
        inputs, indices = batch.build_inputs(self)
        logits_to_keep = batch.loss_mask if batch.inputs.shape[1] > self.max_packed_length else indices
        # A hook, because the last of `output_hidden_states` is not the last hidden state in every model (Gemma 3n).
        outputs: list[Tensor] = []
        decoder = self.model.base_model.get_decoder()
        with self.enable_autocast(), decoder.register_forward_hook(lambda _, __, output: outputs.append(output[0])):
            logits = self.model(**inputs, logits_to_keep=logits_to_keep).logits
        return logits.flatten(0, -2), outputs[0].flatten(0, 1)[indices] if with_hidden else None

    @torch.no_grad()
    def sum_logprobs(self, sequences: Sequence[TokenSequence], temperature: float = 1.0) -> list[float]:
        """The total log-probability of each sequence's completion tokens."""
        logprobs, _ = self(CompletionBatch.from_sequences(sequences, self.device), temperature)
        lengths = [sequence.completion_length for sequence in sequences]
        return [sequence_logprobs.sum().item() for sequence_logprobs in logprobs.cpu().split(lengths)]

    @torch.no_grad()
    def compute_next_token_probabilities(self, prompts: Sequence[list[int]]) -> Tensor:
        """[prompts, vocabulary], on the CPU."""
        sequences = [TokenSequence.from_prompt_completion(ids, [0]) for ids in prompts]
        logits, _ = self.compute_logits(CompletionBatch.from_sequences(sequences, self.device))
        return logits.float().softmax(-1).cpu()

    def cache_weights(self, batch_size: int) -> AbstractContextManager[None]:
        """Convert the weights once for many decoding steps. They must not be updated inside this context."""
        if self.compute.uses_cpu_kernels:
            return prepack_weights(self.model, batch_size)
        return precast_weights(self.model) if self.bf16 and self.compute.fast_kernels else nullcontext()

    def build_merged_model(
        self, weights: Mapping[str, Tensor] | None = None, adapter_directory: Path | None = None
    ) -> PreTrainedModel:
        """An adapter is saved with the tokenizer if its base lacks rows, so that `AutoPeftModel` adds them."""
        model = super().build_merged_model(weights, adapter_directory)
        has_adapter = adapter_directory and adapter_directory.is_dir()
        if has_adapter and list_missing_tokens(load_config(model.loaded_from), self.chat.tokenizer):
            self.chat.tokenizer.save_pretrained(adapter_directory)
        return model

    def save_model(
        self, directory: Path, metadata: Mapping[str, object], weights: Mapping[str, Tensor] | None = None
    ) -> None:
        """Save with `metadata` in the config, and a generation config that makes `generate` sample as training did."""
        with write_atomically(directory) as path:
            model = self.build_merged_model(weights, path / "adapter")
            model.config.update({BASE_DTYPE_KEY: read_base_dtype(load_config(model.loaded_from)), **metadata})
            save_language_model(model, self.chat, path, [model.loaded_from])
