"""Detection and redaction of credentials in a judge's `endpoint` and `request`.

A redacted value is still sent to the server, so a false positive affects only the saved copy of the recipe.
"""

import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote, unquote_plus, urlsplit

API_KEY_VARIABLE = "RLHF_JUDGE_API_KEY"
REDACTED = "<redacted>"

_MIN_MASKED_LENGTH = 4  # A shorter string would match ordinary words in a message.

_SECRET_NAME = re.compile(
    r"(key|secret|header|credential|cookie)s?$|(token|passw(or)?d|pwd|passphrase|auth|bearer|jwt|signature)$"
    r"|authori[sz]ation|authentication|(access|api|auth)tokens$"
)
_ORDINARY_NAME = re.compile(r"cachekey$|^(bos|eos|pad|sep|unk|stop|start|end|max|min)[a-z]*token$")
_KEY_FORMAT = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:sk|pk|rk|gsk|xai|pplx|nvapi|ghp|glpat)[-_]\S{4}|hf_\w{8}|AIza\S{8}|AKIA\w{8}|eyJ\S{8})"
    r"|^(?i:bearer) \S+$|://[^/\s]+@|(?i:key|token|secret|password|sig)=\S"
)
_SECRET_WORD = re.compile(r"(?i)(?:secret|password|(?<![a-z])(?:key|token)(?![a-z]))[-_:]?\w|\w[-_]?secret")
# Long, in mixed case, or with letters between digits: patterns that match no words and few version numbers.
_RANDOM_TEXT = re.compile(r"[A-Za-z0-9]{16}|[\w-]{22}|(?:[a-z][A-Z].*?){3}|^[0-9a-fA-F]{8,}$|(?:\d[A-Za-z]+){2}\d")
# In these REST paths the next segment is a resource name or an account id, which can look random.
_RESOURCE_COLLECTION = re.compile(
    r"(account|deployment|endpoint|engine|gateway|model|project|subscription|workspace)s$"
)
_ACCOUNT_ID_HOSTS = ("gateway.ai.cloudflare.com", "api.runpod.ai")
# Servers read credentials from query parameters of any name (`code`, `sig`), so only these are saved.
_PUBLIC_PARAMETERS = ("api-version", "api_version")


def get_api_key() -> str:
    return os.environ.get(API_KEY_VARIABLE, "").strip()


def _is_secret_name(name: object) -> bool:
    letters = re.sub(r"[^a-z]", "", str(name).lower())
    return bool(_SECRET_NAME.search(letters)) and not _ORDINARY_NAME.search(letters)


def _contains_api_key(text: str) -> bool:
    api_key = get_api_key()
    return bool(_KEY_FORMAT.search(text)) or (len(api_key) >= 2 * _MIN_MASKED_LENGTH and api_key in text)


def _is_secret_segment(segment: str, previous_segment: str, host: str | None) -> bool:
    if _contains_api_key(segment):
        return True
    if _RESOURCE_COLLECTION.search(previous_segment) or host in _ACCOUNT_ID_HOSTS:
        return False
    if re.fullmatch(r"v\d\w{0,7}|openai|chat|", segment):
        return False
    return _is_secret_name(previous_segment) or bool(_SECRET_WORD.search(segment) or _RANDOM_TEXT.search(segment))


def _redact_parameter(parameter: str) -> str:
    name, _, value = parameter.partition("=")
    if not parameter or (name in _PUBLIC_PARAMETERS and re.fullmatch(r"[\w.-]*", value)):
        return parameter
    return f"{name}={REDACTED}" if value.strip("=") else REDACTED  # A bare token can end in base64 padding.


def redact_endpoint(endpoint: str) -> str:
    """Replace with `REDACTED` each path segment that looks like a credential, and each value in the query."""
    url = urlsplit(endpoint)
    segments = url.path.split("/")
    redacted_path = "/".join(
        REDACTED if _is_secret_segment(unquote(segment), previous_segment, url.hostname) else segment
        for previous_segment, segment in zip(["", *segments], segments, strict=False)
    )
    redacted = url._replace(path=redacted_path, query="&".join(map(_redact_parameter, url.query.split("&"))))
    return endpoint if redacted == url else redacted.geturl()


def redact_request(value: object, is_secret: bool = False) -> object:
    """Replace with `REDACTED` every value, at any depth, that has a key's format or is under a credential's name."""
    if isinstance(value, Mapping):
        # A header can be written as {name: X-Api-Key, value: ...}.
        is_secret_pair = _is_secret_name(value.get("name"))
        return {
            name: redact_request(item, is_secret or _is_secret_name(name) or (is_secret_pair and name == "value"))
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact_request(item, is_secret) for item in value]
    if value is None or isinstance(value, bool):
        return value
    return REDACTED if is_secret or _contains_api_key(str(value)) else value


def _iterate_leaves(value: object) -> Iterator[object]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_leaves(item)
    else:
        yield value


def _split_endpoint(endpoint: str) -> list[str]:
    """Return the path segments and the query values."""
    url = urlsplit(endpoint)
    return [*url.path.split("/"), *(re.sub(r"^[^=]*=(?=[^=])", "", parameter) for parameter in url.query.split("&"))]


def find_secrets(endpoint: str, request: Mapping[str, object]) -> list[str]:
    """Return the strings to mask in a server's error message, longest first: the API key and all redacted values."""
    originals = _iterate_leaves([_split_endpoint(endpoint), request])
    redacted = _iterate_leaves([_split_endpoint(redact_endpoint(endpoint)), redact_request(request)])
    values = [str(original) for original, saved in zip(originals, redacted, strict=True) if saved == REDACTED]
    # A server may echo a value percent-decoded, or only the token of "Bearer TOKEN".
    forms = {form for value in values for form in (value, unquote(value), unquote_plus(value), *value.split()[-1:])}
    secrets = {form for form in forms if len(form) >= _MIN_MASKED_LENGTH} | {get_api_key()}
    return sorted(filter(None, secrets), key=len, reverse=True)
