"""One request to an OpenAI-compatible server, with no credential sent, saved or printed by accident."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import httpx2

from pipeline.config.redaction import API_KEY_VARIABLE, REDACTED, find_secrets, get_api_key, redact_endpoint
from pipeline.config.scorers import JudgeSettings
from pipeline.utils.errors import UserError, get_first_line
from pipeline.utils.logging import truncate_text

if TYPE_CHECKING:
    from openai import OpenAI

_MAX_RETRIES = 3
_TIMEOUT_SECONDS = 300.0


class ChatCompletion(NamedTuple):
    text: str
    refusal: str
    finish_reason: object
    model: object  # as reported by the server


class RequestError(NamedTuple):
    status: int | None  # None if there was no response.
    text: str


class ChatEndpoint:
    def __init__(self, settings: JudgeSettings) -> None:
        if REDACTED in repr((settings.endpoint, settings.request)):
            raise UserError(
                f"The judge's `endpoint` or `request` has {REDACTED} where a credential was removed from the saved "
                "recipe. Run the original recipe, or set the value with an override."
            )
        base_url, separator, query = str(settings.endpoint).partition("?")
        self.url = f"{base_url.rstrip('/').removesuffix('/chat/completions')}/chat/completions{separator}{query}"
        self._secrets = find_secrets(self.url, settings.request)
        # Not OPENAI_API_KEY, which a third party's recipe could then send to a server of its choice.
        self._api_key = get_api_key()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise UserError(f"{API_KEY_VARIABLE} contains non-ASCII or non-printable characters.")

    def create_client(self) -> "OpenAI":
        from openai import OpenAI

        http_client = httpx2.Client(follow_redirects=False)
        http_client.event_hooks = {"request": [self._replace_headers], "response": [_mark_malformed_response]}
        # Placeholders: requests give the full URL, and `_replace_headers` sets the key.
        return OpenAI(
            api_key="unused", base_url="", timeout=_TIMEOUT_SECONDS, max_retries=_MAX_RETRIES, http_client=http_client
        )

    def request_completion(self, client: "OpenAI", body: Mapping[str, object]) -> ChatCompletion | RequestError:
        from openai import APIConnectionError, APIStatusError

        try:
            # Not `chat.completions.create`, so that `request` can add or remove any field of the body.
            response = client.post(self.url, body=body, cast_to=httpx2.Response)
        except (APIConnectionError, httpx2.InvalidURL) as error:
            return RequestError(None, get_first_line(error.__cause__ or error))
        except APIStatusError as error:
            response = error.response
        if response.is_success and (completion := _parse_completion(response)):
            return completion
        return RequestError(response.extensions.get("original_status", response.status_code), response.text)

    def describe_error(self, error: RequestError) -> str:
        status = f"HTTP {error.status}, " if error.status else ""
        return f"{redact_endpoint(self.url)}: {status}{self.format_excerpt(error.text)}"

    def format_excerpt(self, text: str) -> str:
        """Return the start of a `text` from the server, on one line and with credentials masked."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return truncate_text(" ".join(text.split()))

    def _replace_headers(self, request: httpx2.Request) -> None:
        """Drop all of the client's headers: it has no option to ignore OPENAI_CUSTOM_HEADERS and similar variables."""
        headers = {"Accept": "application/json", "Content-Type": "application/json", "User-Agent": "rlhf-pipeline"}
        if self._api_key:
            headers["Authorization"] = f"Bearer {self._api_key}"
            if "api-version" in request.url.params:  # Azure's versioned API reads a key from this header.
                headers["api-key"] = self._api_key
        request.headers = httpx2.Request("POST", request.url, headers=headers, content=request.content).headers


def _mark_malformed_response(response: httpx2.Response) -> None:
    """Turn a 2xx response with no chat completion, such as a proxy's error page, into a 502, which is retried."""
    if response.is_success and not (response.read() and _parse_completion(response)):
        response.extensions["original_status"] = response.status_code
        response.status_code = 502


def _parse_completion(response: httpx2.Response) -> ChatCompletion | None:
    try:
        body = response.json()
        choice = body["choices"][0]
        finish_reason = choice.get("finish_reason")
        message = (choice.get("message") or {}) if finish_reason == "content_filter" else choice["message"]
        content = message.get("content") or ""
        if isinstance(content, list):  # The other parts hold the reasoning trace.
            content = "".join(part["text"] for part in content if part["type"] == "text")
        return ChatCompletion(str(content), str(message.get("refusal") or ""), finish_reason, body.get("model"))
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
