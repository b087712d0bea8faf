"""Verdicts of an LLM judge behind an OpenAI-compatible server."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import TYPE_CHECKING

from pipeline.config.redaction import API_KEY_VARIABLE
from pipeline.config.scorers import JudgeSettings
from pipeline.data.records import Message, to_messages
from pipeline.rewards.chat_client import ChatCompletion, ChatEndpoint, RequestError
from pipeline.rewards.verdicts import JudgeFailure, Verdict, parse_verdict
from pipeline.utils.errors import UserError
from pipeline.utils.logging import logger

if TYPE_CHECKING:
    from openai import OpenAI

_MAX_CONCURRENT_REQUESTS = 4
_MAX_CONSECUTIVE_OUTAGES = 12
# A truncated completion is requested again at the next limit. Starting at the last would exceed a short context.
_TOKEN_LIMITS = (512, 4096, 16384)

_PROBE = to_messages("Answer with the word A.")
_REMINDER = "Answer with one word only: A, B or tie."

_REJECTION_STATUSES = (400, 403, 413, 422, 451)
_CONTENT_FILTER_ERROR = re.compile(r"content.?(filter|policy|management)|moderation|flagged", re.I)
_TOKEN_LIMIT_ERROR = "output limit was reached"

_OUTAGE = "the request failed"
_CONTENT_FILTER = "the server's content filter blocked the query"
_TOKEN_LIMIT = "the model reached its token limit before a verdict; raise `request.max_tokens`"


class EndpointBackend:
    def __init__(self, settings: JudgeSettings) -> None:
        self._endpoint = ChatEndpoint(settings)
        self._request = settings.request
        body = {"model": settings.model, "temperature": 0, "max_tokens": _TOKEN_LIMITS[0], **settings.request}
        self._configured_body = {key: value for key, value in body.items() if value is not None}
        self._body = dict(self._configured_body)  # `_adapt_body` changes this copy.
        self._larger_limits: Sequence[int] = () if "max_tokens" in settings.request else _TOKEN_LIMITS[1:]
        if self._larger_limits and "max_completion_tokens" in self._body:
            del self._body["max_tokens"]
            self._larger_limits = ()

    @cached_property
    def identity(self) -> object:
        """Includes the model that the server reports, because some servers ignore the requested name."""
        with self._endpoint.create_client() as client:
            while isinstance(response := self._send_messages(client, _PROBE), RequestError):
                if not self._adapt_body(response):
                    raise self._build_error(response)
        return self._endpoint.url, self._configured_body, response.model

    def iter_verdicts(self, queries: Sequence[str]) -> Iterator[tuple[str, Verdict | JudgeFailure]]:
        _ = self.identity  # Its probe adapts the body, before any thread reads it.
        pool = ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS)
        outage_count = 0
        with self._endpoint.create_client() as client:
            try:
                outcomes = pool.map(partial(self._request_verdict, client), queries)
                for query, outcome in zip(queries, outcomes, strict=True):
                    is_outage = isinstance(outcome, JudgeFailure) and outcome.cause == _OUTAGE
                    outage_count = outage_count + 1 if is_outage else 0
                    if outage_count == _MAX_CONSECUTIVE_OUTAGES:
                        raise UserError(f"The judge stopped responding: {outcome}. Earlier verdicts are cached.")
                    yield query, outcome
            finally:
                pool.shutdown(wait=False, cancel_futures=True)

    def _adapt_body(self, error: RequestError) -> bool:
        """Replace a parameter that `error` names and that reasoning models reject. Return whether there was one."""
        if error.status not in (400, 422):
            return False
        if "max_tokens" in error.text and "max_tokens" in self._body:
            del self._body["max_tokens"]
            self._body.setdefault("max_completion_tokens", self._request.get("max_tokens", _TOKEN_LIMITS[-1]))
            self._larger_limits = ()
            return True
        if "temperature" in error.text and "temperature" in self._body.keys() - self._request.keys():
            del self._body["temperature"]
            logger.info("The judge rejects `temperature: 0`, so its verdicts are sampled at its default temperature.")
            return True
        return False

    def _send_messages(
        self, client: "OpenAI", messages: list[Message], **overrides: object
    ) -> ChatCompletion | RequestError:
        return self._endpoint.request_completion(client, {**self._body, **overrides, "messages": messages})

    def _request_verdict(self, client: "OpenAI", query: str) -> Verdict | JudgeFailure:
        messages = to_messages(query)
        for _ in range(2):
            completion = self._request_completion(client, messages)
            if isinstance(completion, JudgeFailure):
                return completion
            if completion.finish_reason == "content_filter":
                return JudgeFailure(_CONTENT_FILTER)
            if completion.refusal or completion.finish_reason == "refusal":
                return JudgeFailure("the model refused the query", self._endpoint.format_excerpt(completion.refusal))
            if verdict := parse_verdict(completion.text, is_truncated=completion.finish_reason == "length"):
                return verdict
            text = completion.text
            # At temperature 0, repeating the same messages would return the same completion.
            messages = [*messages, {"role": "assistant", "content": text}, *to_messages(_REMINDER)]
        return JudgeFailure("its completion was not A, B or tie", self._endpoint.format_excerpt(text))

    def _request_completion(self, client: "OpenAI", messages: list[Message]) -> ChatCompletion | JudgeFailure:
        """Raise the token limit until the completion ends or has a verdict."""
        for overrides in ({}, *({"max_tokens": limit} for limit in self._larger_limits)):
            response = self._send_messages(client, messages, **overrides)
            if isinstance(response, ChatCompletion):
                if response.finish_reason != "length" or parse_verdict(response.text, is_truncated=True):
                    return response
            elif overrides and response.status in (400, 422):  # The larger limit exceeds the model's context.
                return JudgeFailure(_TOKEN_LIMIT, self._endpoint.describe_error(response))
            else:
                return self._classify_error(client, response)
        return JudgeFailure(_TOKEN_LIMIT)

    def _classify_error(self, client: "OpenAI", error: RequestError) -> JudgeFailure:
        """Return the failure of one query, or raise if `error` would recur on every query."""
        detail = self._endpoint.describe_error(error)
        if error.status in (200, *_REJECTION_STATUSES) and _CONTENT_FILTER_ERROR.search(error.text):
            return JudgeFailure(_CONTENT_FILTER, detail)
        if _TOKEN_LIMIT_ERROR in error.text:
            return JudgeFailure(_TOKEN_LIMIT, detail)
        if error.status == 403:  # The API key is the cause only if the server also forbids the probe.
            response = self._send_messages(client, _PROBE)
            if isinstance(response, RequestError) and response.status == 403:
                raise self._build_error(response)
        elif _get_configuration_hint(error):
            raise self._build_error(error)
        return JudgeFailure("the server rejected the query" if error.status in _REJECTION_STATUSES else _OUTAGE, detail)

    def _build_error(self, error: RequestError) -> UserError:
        hint = _get_configuration_hint(error)
        if error.status in (400, 422):
            hint = "`request` sets the body's parameters, and null removes one."
        return UserError(f"The judge's request failed. {self._endpoint.describe_error(error)}. {hint}".strip())


def _get_configuration_hint(error: RequestError) -> str:
    """Return "" unless the status of `error` indicates a wrong API key, URL or model name."""
    if error.status in (401, 403):
        return f"The API key is read from {API_KEY_VARIABLE}."
    if error.status in (*range(300, 400), 404, 405):
        return "Check the model name and the path of `endpoint`, which usually ends in /v1."
    return ""
