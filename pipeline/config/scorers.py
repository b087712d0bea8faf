"""The recipe keys of a reward or a judge."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SkipValidation,
    ValidationError,
    field_serializer,
    field_validator,
    model_validator,
)

from pipeline.config.redaction import API_KEY_VARIABLE, redact_endpoint, redact_request

TRAINED = "trained"
"""In `ppo.reward` and `evaluate.judge`: the reward model of this run."""
HUMAN_JUDGE = "people"
"""As a judge: human annotators, who compare two anonymized completions at a time in a browser."""


class Section(BaseModel):
    """The base class of all settings: immutable, and with no unknown keys."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)


class ScorerSettings(Section):
    """A reward or a judge: a sequence classifier or a Python function."""

    model: str | None = None
    function: SkipValidation[str | Callable[..., object] | None] = None  # `_check_scorer` has a clearer message.
    label: str | None = Field(default=None, coerce_numbers_to_str=True)
    reply_only: bool = False
    weight: float = 1.0

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: object) -> object:
        if callable(value) or (isinstance(value, str) and re.search(r":[\w.]+$", value)):
            return {"function": value}
        return {"model": str(value)} if isinstance(value, str | Path) else value

    @model_validator(mode="after")
    def _check_scorer(self) -> Self:
        if (self.model is None) == (self.function is None):
            raise ValueError("give either `model` or `function`")
        if self.function is not None and (self.label or self.reply_only):
            raise ValueError("`label` and `reply_only` are for a `model`, not a `function`")
        if self.model is None and not (callable(self.function) or ":" in str(self.function)):
            raise ValueError("write a function as `file.py:name` or `package.module:name`")
        return self

    @field_serializer("function")
    def _serialize_function(self, function: str | Callable[..., object] | None) -> str | None:
        return None if function is None else self.name

    @property
    def name(self) -> str:
        if not callable(self.function):
            return str(self.model or self.function)
        function = self.function.func if isinstance(self.function, partial) else self.function
        definition = function if hasattr(function, "__qualname__") else type(function)
        name = f"{definition.__module__}:{definition.__qualname__}"
        return f"{name}@{function.__code__.co_firstlineno}" if name.endswith("<lambda>") else name


class JudgeSettings(ScorerSettings):
    """A scorer, or an LLM-as-a-judge with a `rubric`, run locally or at an OpenAI-compatible `endpoint`."""

    rubric: str | None = None
    endpoint: str | None = None
    request: dict[str, object] = {}
    host: str | None = None
    port: Annotated[int, Field(ge=0, lt=2**16)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _restore_endpoint_model(cls, value: object) -> object:
        """A model name such as `llama3:8b` is first parsed as a function. With an `endpoint`, it is a model."""
        if isinstance(value, dict) and value.get("endpoint") and isinstance(value.get("function"), str):
            return {**value, "model": value["function"], "function": None}
        return value

    @field_validator("endpoint", "request", mode="wrap")
    @classmethod
    def _hide_invalid_value(cls, value: object, validate: Callable[[object], object]) -> object:
        """The default message for a wrong type quotes the value, which may hold a credential."""
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("`endpoint` is one URL, and `request` is a mapping with string keys") from None

    @field_serializer("endpoint")
    def _serialize_endpoint(self, endpoint: str | None) -> str | None:
        return endpoint and redact_endpoint(endpoint)

    @field_serializer("request")
    def _serialize_request(self, request: dict[str, object]) -> object:
        return redact_request(request)

    @model_validator(mode="after")
    def _check_endpoint(self) -> Self:
        if "://" in self.name:
            raise ValueError("give the server's URL as `endpoint`, and the name of its model as the judge")
        if self.function is not None and (self.rubric or self.endpoint):
            raise ValueError("`rubric` and `endpoint` are for a language model, not a `function`")
        if (self.host or self.port is not None) and self.model != HUMAN_JUDGE:
            raise ValueError(f"`host` and `port` are for the judge `{HUMAN_JUDGE}`")
        if self.request and not self.endpoint:
            raise ValueError("`request` is for an `endpoint`")
        if self.endpoint is not None:
            url = urlsplit(self.endpoint)
            if url.scheme not in ("http", "https") or not url.hostname:
                raise ValueError("`endpoint` is a URL, as in http://127.0.0.1:8080/v1")
            has_key_in_request = re.search(r"(?i)'(x-)?(api.?key|authorization)':", repr(self.request))
            if url.username or url.password or url.fragment or has_key_in_request:
                raise ValueError(f"`endpoint` and `request` are saved to disk: set the API key in {API_KEY_VARIABLE}")
        return self


ONE_OR_MORE = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Scorers = Annotated[list[ScorerSettings], ONE_OR_MORE, Field(min_length=1)]
Judges = Annotated[list[JudgeSettings], ONE_OR_MORE, Field(min_length=1)]
