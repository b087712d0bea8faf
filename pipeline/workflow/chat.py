"""`rlhf chat`: a conversation with one or more models."""

from collections.abc import Callable

from pipeline.config.commands import SamplingSettings
from pipeline.data.records import InvalidRowError, Message, Record
from pipeline.distributed.context import DistributedContext
from pipeline.evaluation.model_spec import resolve_models
from pipeline.evaluation.sampling import ModelSampler, MultiModelEncoder, resolve_sampling
from pipeline.generation.completions import Completion
from pipeline.generation.continuous_batching import GenerationRequest
from pipeline.generation.sampler import sample_requests
from pipeline.models.loading import suppress_transformers_logging
from pipeline.utils.errors import UserError

StreamCallback = Callable[[list[str]], object]


class Conversation:
    """Each model's history has the user's turns and its own completions. The text format keeps no history."""

    @suppress_transformers_logging()
    def __init__(self, settings: SamplingSettings) -> None:
        self._distributed = DistributedContext(settings)
        specs = resolve_models(settings.models)
        self._encoder = MultiModelEncoder(specs, resolve_sampling(settings, specs))
        with self._distributed.handle_failures():
            self._samplers = [ModelSampler(spec, self._encoder, self._distributed) for spec in specs]
        self._turn_count = 0
        self.names = [spec.name for spec in specs]
        self.reset()

    def reset(self) -> None:
        self.histories: list[list[Message]] = [[] for _ in self.names]

    def say(self, text: str, watch: StreamCallback = lambda texts: None) -> list[str]:
        """Return each model's completion of the user turn `text`. `watch` is called with them after each token."""
        if self._encoder.sampling.format == "text":
            self.reset()
        self._turn_count += 1
        user_turn = {"role": "user", "content": text}
        texts = ["" for _ in self.names]
        with self._distributed.handle_failures():
            for index, history in enumerate(self.histories):
                self._stream_completion(index, [*history, user_turn], texts, watch)
        for history, completion in zip(self.histories, texts, strict=True):
            history += [user_turn, {"role": "assistant", "content": completion}]
        return texts

    def _stream_completion(self, index: int, messages: list[Message], texts: list[str], watch: StreamCallback) -> None:
        """Sample the model at `index`, updating `texts[index]` after each token."""
        sampler = self._samplers[index]
        try:
            prompt = self._encoder.encode_prompt(sampler.spec.name, Record(prompt=messages))
        except InvalidRowError as error:
            raise UserError(f"Cannot encode the prompt: {error}.") from None

        def update_text(ids: list[int]) -> None:
            completion = Completion(prompt, sampler.model.chat.decode_completion(ids), ids, finished=False)
            texts[index] = sampler.postprocess(completion).text
            watch(texts)

        config = self._encoder.sampling
        request = GenerationRequest(prompt.ids, (config.seed, self._turn_count, index), update_text)
        (output,) = sample_requests(
            sampler.model, [request], config.max_new_tokens, config.temperature, self._distributed.token_budget
        )
        update_text(output.ids)
