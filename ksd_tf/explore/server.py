"""Serve the page on loopback, with only the routes that it uses."""

import re
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import gradio as gr
import uvicorn
from fastapi import FastAPI
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_UPLOAD_SIZE = "100mb"
SHUTDOWN_TIMEOUT_SECONDS = 1  # an open page never closes its event stream
LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
# Images reach the page as data URIs, so Gradio's file and proxy routes stay closed.
ALLOWED_PATH = re.compile(
    r"/(|config|theme\.css|favicon\.ico|manifest\.json|(assets|static)/.+"
    r"|gradio_api/(info|app_id|upload|upload_progress|queue/(join|data)|(run|heartbeat)/[\w-]+))/?"
)
CONTENT_SECURITY_POLICY = (
    "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; frame-ancestors 'none'"
)


def serve_page(blocks: gr.Blocks, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Serve `blocks` on the listening socket `listener` until Ctrl-C."""
    server = create_server(blocks)
    with suppress(KeyboardInterrupt):
        on_ready()  # the socket already accepts connections
        server.run([listener])


def create_server(blocks: gr.Blocks) -> uvicorn.Server:
    """Mount `blocks` directly: `Blocks.launch` reads sharing options from the environment."""
    app = gr.mount_gradio_app(
        FastAPI(openapi_url=None),
        blocks,
        "/",
        footer_links=[],
        run_history=False,
        max_file_size=MAX_UPLOAD_SIZE,
        ssr_mode=False,
        enable_monitoring=False,
        mcp_server=False,
        pwa=False,
        theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
        css_paths=Path(__file__).with_name("page.css"),
    )
    config = uvicorn.Config(
        _restrict_requests(app),
        interface="asgi3",
        log_level="critical",
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)


def _restrict_requests(app: ASGIApp) -> ASGIApp:
    """Reject other routes, and other sites' requests, and forbid loading from other hosts."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Content-Security-Policy"] = CONTENT_SECURITY_POLICY
            await send(message)

        if scope["type"] == "lifespan" or _is_allowed(scope):
            await app(scope, receive, send_with_policy)
        else:
            await PlainTextResponse("Forbidden", 403)(scope, receive, send)

    return handle_request


def _is_allowed(scope: Scope) -> bool:
    headers = Headers(scope=scope)
    host = headers.get("host", "")  # another name for this address would be DNS rebinding
    is_same_origin = headers.get("origin", f"http://{host}") == f"http://{host}"
    is_known_path = ALLOWED_PATH.fullmatch(scope["path"])
    return bool(LOOPBACK_HOST.fullmatch(host) and is_same_origin and is_known_path)
