"""The annotation page's HTTP server, with token authentication and defenses against CSRF and DNS rebinding."""

import ipaddress
import os
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from urllib.parse import quote

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from pipeline.annotation.agreement import compute_label_statistics
from pipeline.annotation.queue import AnnotationQueue, Id, InvalidSubmissionError, LabelSubmission, Name
from pipeline.utils.errors import UserError

TOKEN_VARIABLE = "RLHF_ANNOTATE_TOKEN"
DEFAULT_PORT = 8765
MAX_REQUEST_BYTES = 128 * 1024
_MIN_TOKEN_LENGTH = 16

_STATIC_FILES = {"/": "index.html", "/page.css": "page.css", "/page.js": "page.js", "/stats.js": "stats.js"}
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_RESPONSE_HEADERS = [
    ("content-security-policy", _CONTENT_SECURITY_POLICY),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
]


class _LeaseRequest(BaseModel):
    annotator: Name


class _UndoRequest(_LeaseRequest):
    label: Id


def _is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def _build_error(status_code: int, message: str) -> Response:
    return JSONResponse({"error": message}, status_code)


def _check_request(scope: Scope, token: str | None) -> Response | None:
    """Return the error response for a request that must be rejected, or None."""
    headers = Headers(scope=scope)
    host = headers.get("host", "")
    is_api = scope["path"] not in _STATIC_FILES
    # DNS rebinding can point another site's host name here. That site lacks the token, so a token permits any name.
    if not token and not _is_loopback(host if host.endswith("]") else host.rsplit(":", 1)[0]):
        return _build_error(403, "The host name must be localhost or a loopback address.")
    is_same_origin = headers.get("origin", f"http://{host}") in (f"http://{host}", f"https://{host}")
    if not is_same_origin or (is_api and headers.get("sec-fetch-site", "none") not in ("same-origin", "none")):
        return _build_error(403, "Cross-origin requests are not allowed.")
    authorization = headers.get("authorization", "").encode()
    if is_api and token and not secrets.compare_digest(authorization, f"Bearer {token}".encode()):
        return _build_error(401, "The token is missing or wrong. Open the full URL that `rlhf annotate` printed.")
    if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        return _build_error(413, f"A request needs a Content-Length of at most {MAX_REQUEST_BYTES // 1024} kB.")
    if scope["method"] == "POST" and headers.get("content-type", "").split(";")[0] != "application/json":
        return _build_error(415, "Content-Type must be application/json.")
    return None


async def _handle_error(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return _build_error(422, f"{error.errors()[0]['loc'][-1]}: {error.errors()[0]['msg']}")
    return _build_error(422 if isinstance(error, InvalidSubmissionError) else 503, str(error))


def _create_app(queue: AnnotationQueue, token: str | None) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    for error_type in (RequestValidationError, InvalidSubmissionError, UserError):
        app.add_exception_handler(error_type, _handle_error)
    contents = {name: (files(__package__) / "static" / name).read_bytes() for name in _STATIC_FILES.values()}

    async def get_static_file(request: Request) -> Response:
        name = _STATIC_FILES[request.scope["path"]]
        return Response(contents[name], media_type=_MEDIA_TYPES[name.rpartition(".")[2]])

    for path in _STATIC_FILES:
        app.add_route(path, get_static_file)

    @app.get("/api/project")
    async def get_project() -> Response:
        guidelines = queue.settings.guidelines
        return JSONResponse({"guidelines": guidelines, "format": queue.format, "is_comparison": queue.is_comparison})

    # The POST handlers run on the event loop: each takes about 1 ms under one lock, so threads would only add overhead.
    @app.post("/api/next")
    async def lease_task(request: _LeaseRequest) -> Response:
        return JSONResponse(queue.get_view(request.annotator))

    @app.post("/api/label")
    async def submit_label(submission: LabelSubmission) -> Response:
        queue.submit_label(submission)
        return JSONResponse(queue.get_view(submission.annotator))

    @app.post("/api/undo")
    async def undo_label(request: _UndoRequest) -> Response:
        written = queue.undo_label(request.annotator, request.label)
        return JSONResponse({**queue.get_view(request.annotator), "written": written})

    @app.get("/api/stats")
    def get_statistics() -> Response:
        return JSONResponse(compute_label_statistics(queue.store))

    async def dispatch_request(scope: Scope, receive: Receive, send: Send) -> None:
        await (_check_request(scope, token) or app)(scope, receive, send)

    return dispatch_request


def _resolve_token(host: str) -> str | None:
    """Return the token in `TOKEN_VARIABLE`, else a random one unless the server listens on loopback."""
    token = os.environ.get(TOKEN_VARIABLE)
    if not token:
        return None if _is_loopback(host) else secrets.token_urlsafe(24)
    if len(token) < _MIN_TOKEN_LENGTH or not (token.isascii() and token.isprintable()) or " " in token:
        raise UserError(f"{TOKEN_VARIABLE} needs {_MIN_TOKEN_LENGTH} or more ASCII characters, and no spaces.")
    return token


def open_listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot listen on {host}, port {port}: {cause}. Set --port or the judge's `port`.") from None


@contextmanager
def serve_queue(queue: AnnotationQueue, listener: socket.socket) -> Iterator[str]:
    """Serve `queue` and yield the page's URL. A background thread leaves the main one free for sampling and Ctrl-C."""
    host, port, *_ = listener.getsockname()
    token = _resolve_token(host)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Otherwise each response waits 40 ms for an ACK.
    config = uvicorn.Config(
        _create_app(queue, token),
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_level="error",
        proxy_headers=False,
        headers=_RESPONSE_HEADERS,
        timeout_graceful_shutdown=2,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    name = socket.gethostname() if ipaddress.ip_address(host).is_unspecified else f"[{host}]" if ":" in host else host
    try:
        # Browsers do not send the URL fragment, so the token appears in no access log.
        yield f"http://{name}:{port}/" + (f"#{quote(token, safe='')}" if token else "")
    finally:
        server.should_exit = True
        thread.join()
