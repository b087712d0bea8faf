"""A Python function as a reward or a judge, called as TRL's `GRPOTrainer` calls it."""

import copy
import inspect
import math
import traceback
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import cast

from transformers import TrainerState
from trl import is_conversational
from trl.rewards import reasoning_accuracy_reward, think_format_reward

from pipeline.config.scorers import ScorerSettings
from pipeline.data.reasoning import split_reasoning
from pipeline.data.records import Message, to_messages
from pipeline.generation.completions import Completion
from pipeline.utils.errors import UserError, get_first_line
from pipeline.utils.logging import truncate_text
from pipeline.utils.user_code.event_loop import resolve_coroutine
from pipeline.utils.user_code.function_loader import import_function


class FunctionScorer:
    """Calls a sync or async function with those of TRL's keyword arguments and of `columns` that it accepts."""

    def __init__(self, settings: ScorerSettings, columns: Collection[str]) -> None:
        self.name = settings.name
        self.function = settings.function if callable(settings.function) else import_function(settings.name)
        self.columns = columns
        self.trainer_state = TrainerState(max_steps=1)  # Not 0, since a schedule divides by `max_steps`.
        self.logged_metrics: defaultdict[str, list[float]] = defaultdict(list)
        try:
            signature = inspect.signature(self.function)
        except ValueError:
            raise UserError(f"{self.name} has no inspectable signature. Use `file.py:name`.") from None
        # The functions in `trl.rewards` accept only messages, and annotate `completions` as lists of dicts.
        self.needs_messages = "dict" in str(getattr(signature.parameters.get("completions"), "annotation", "")).lower()
        unwrapped = getattr(self.function, "func", self.function)  # As of a `functools.partial`.
        self.needs_think_tags = unwrapped in (think_format_reward, reasoning_accuracy_reward)
        has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        available = self._build_arguments([])
        self.argument_names = [name for name in available if has_kwargs or name in signature.parameters]
        try:
            signature.bind(**dict.fromkeys(self.argument_names))
        except TypeError as error:
            names = ", ".join(available)
            raise UserError(f"{self.name} cannot be called: {error}. Available keyword arguments: {names}.") from None

    def __call__(self, completions: Sequence[Completion]) -> list[float | None]:
        """Return one score for each completion, or None where the function could not score it."""
        available = self._build_arguments(completions)
        arguments = {name: available[name] for name in self.argument_names}
        first_completion = self._format_completion(completions[0], self.needs_think_tags)
        example = f"The first completion was {truncate_text(repr(first_completion))}"
        try:
            # A copy, since the function may modify its arguments.
            result = resolve_coroutine(self.function(**copy.deepcopy(arguments)))
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{type(error).__name__}: {get_first_line(error)} ({frame.filename}, line {frame.lineno})"
            raise UserError(f"{self.name} raised {cause}. {example}") from error
        if isinstance(result, Mapping | Set | str | bytes):  # Iterating one would yield its keys or characters.
            kind = type(result).__name__
            raise UserError(f"{self.name} returned a {kind}. Return a list with one score for each completion.")
        try:
            scores = [None if score is None else float(score) for score in cast(Iterable[float | None], result)]
        except (TypeError, ValueError, OverflowError):
            preview = truncate_text(repr(result), 60)
            raise UserError(f"{self.name} returned {preview}, not a number for each completion. {example}") from None
        if len(scores) != len(completions):
            raise UserError(f"{self.name} returned {len(scores)} scores for {len(completions)} completions. {example}")
        for score, completion in zip(scores, completions, strict=True):
            if score is not None and not math.isfinite(score):
                raise UserError(f"{self.name} returned {score} for {truncate_text(repr(completion.text))}")
        return scores

    def _build_arguments(self, completions: Sequence[Completion]) -> dict[str, object]:
        records = [completion.prompt.record for completion in completions]
        return {name: [record.columns.get(name) for record in records] for name in self.columns} | {
            "prompts": [to_messages(record.prompt) if self.needs_messages else record.prompt for record in records],
            "completions": [self._format_completion(completion, self.needs_think_tags) for completion in completions],
            "raw_completions": [self._format_completion(completion, with_trace=True) for completion in completions],
            "completion_reasoning": [split_reasoning(completion.text).reasoning for completion in completions],
            "completion_ids": [completion.ids for completion in completions],
            "trainer_state": self.trainer_state,
            "log_metric": lambda name, value: self.logged_metrics[name].append(float(value)),
            "log_extra": lambda column, values: None,  # There is no completions table to add a column to.
        }

    def _format_completion(self, completion: Completion, with_trace: bool) -> str | list[Message]:
        text = completion.text if with_trace else completion.get_text_fields()["completion"]
        if self.needs_messages or is_conversational({"prompt": completion.prompt.record.prompt}):
            return [{"role": "assistant", "content": text}]
        return text
