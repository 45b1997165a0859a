"""Routes the requests of `sgcap serve`, and refuses those of other sites."""

import asyncio
import concurrent.futures
import importlib.resources
import ipaddress
import json
import socket
from collections.abc import Awaitable, Callable
from typing import TypeVar

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.web.uploads import UnknownPhotoError, Uploads
from sgcap_jax.data._records import Json

T = TypeVar("T")
MOST_PHOTO_BYTES, _MOST_JSON_BYTES = 32_000_000, 1_000_000
_MOST_CONNECTIONS = 128  # This bounds the memory of uploads that wait for the model.
_FILES = {
  "/": ("page.html", "text/html"),
  "/page.css": ("page.css", "text/css"),
  "/page.js": ("page.js", "text/javascript"),
}
_HEADERS = {
  "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
  "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
  "frame-ancestors 'none'",
  "Cross-Origin-Resource-Policy": "same-origin",
  "X-Content-Type-Options": "nosniff",
  "Cache-Control": "no-store",
}


def listen(host: str, port: int) -> socket.socket:
  """Takes the port, so that one in use is found before the model is loaded."""
  family = socket.AF_INET6 if ":" in host else socket.AF_INET
  try:
    return socket.create_server((host, port), family=family)
  except (OSError, OverflowError) as error:
    raise UserError(
      f"Cannot listen on {host}, port {port}: {error}. Name another --host or --port."
    ) from error


def address_of(listener: socket.socket) -> str:
  host, port, *_ = listener.getsockname()
  return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


def is_local(listener: socket.socket) -> bool:
  return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def make_server(uploads: Uploads, listener: socket.socket, host: str) -> uvicorn.Server:
  """Makes the server, which answers once its `run([listener])` is called."""
  names = {"localhost", host.lower()}
  if not is_local(listener):
    names.add(socket.gethostname().lower())

  async def guard(
    request: Request, answer: Callable[[Request], Awaitable[Response]]
  ) -> Response:
    refusal = _refusal(request, names, is_local(listener))
    response = _json({"error": refusal}, 403) if refusal else await answer(request)
    response.headers.update(_HEADERS)
    return response

  application = Starlette(
    routes=_Endpoints(uploads).routes(),
    middleware=[Middleware(BaseHTTPMiddleware, dispatch=guard)],
    exception_handlers=dict.fromkeys(
      (UserError, HTTPException, ClientDisconnect, Exception), _error
    ),
  )
  config = uvicorn.Config(
    application,
    log_config=None,
    access_log=False,
    proxy_headers=False,
    lifespan="off",
    ws="none",
    limit_concurrency=_MOST_CONNECTIONS,
    timeout_graceful_shutdown=5,
  )
  return uvicorn.Server(config)


def _refusal(request: Request, names: set[str], is_loopback: bool) -> str | None:
  """Says why a request may be another site's doing, or returns None if it is not."""
  host = request.headers.get("host", "").lower()
  # A site can point a name of its own at this machine, so only our names will do.
  name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
  try:
    is_ours = ipaddress.ip_address(name).is_loopback or not is_loopback
  except ValueError:
    is_ours = name in names
  if not is_ours:
    return "This server does not answer to that host name. Use the address it printed."
  origin = request.headers.get("origin", f"http://{host}").lower()
  site = request.headers.get("sec-fetch-site", "none")
  is_link = request.method == "GET" and request.scope["path"] == "/"
  if origin != f"http://{host}" or not (site in ("none", "same-origin") or is_link):
    return "This server does not answer requests from other sites."
  return None


class _Endpoints:
  """The server's routes. The model works on one request at a time, in one thread."""

  def __init__(self, uploads: Uploads) -> None:
    self._uploads, self._worker = uploads, concurrent.futures.ThreadPoolExecutor(1)
    self._abilities = uploads.abilities() | {"most_bytes": MOST_PHOTO_BYTES}

  def routes(self) -> list[Route]:
    photo = "/api/photos/{photo}"
    return [
      *(Route(path, _file) for path in _FILES),
      Route("/api/model", self._model),
      Route("/api/photos", self._add, methods=["POST"]),
      Route(f"{photo}/caption", self._caption, methods=["POST"]),
      Route(f"{photo}/photo.jpg", self._jpeg),
      Route(f"{photo}/drawing.png", self._drawing, methods=["POST"]),
      Route(f"{photo}/drawing.svg", self._drawing, methods=["POST"]),
    ]

  async def _in_turn(self, function: Callable[..., T], *arguments: object) -> T:
    return await asyncio.wrap_future(self._worker.submit(function, *arguments))

  async def _model(self, request: Request) -> Response:
    return _json(self._abilities)

  async def _add(self, request: Request) -> Response:
    content = await _body(request, MOST_PHOTO_BYTES)
    if request.headers.get("content-type", "").startswith("multipart/"):
      raise UserError(
        "Send the file's bytes as the body, as `curl --data-binary` does."
      )
    return _json(await self._in_turn(self._uploads.add, content))

  async def _caption(self, request: Request) -> Response:
    arguments = request.path_params["photo"], await _options(request)
    return _json(await self._in_turn(self._uploads.caption, *arguments))

  async def _jpeg(self, request: Request) -> Response:
    jpeg = await self._in_turn(self._uploads.jpeg, request.path_params["photo"])
    return Response(jpeg, media_type="image/jpeg")

  async def _drawing(self, request: Request) -> Response:
    as_svg = request.scope["path"].endswith(".svg")
    arguments = request.path_params["photo"], await _options(request), as_svg
    picture = await self._in_turn(self._uploads.drawing, *arguments)
    return Response(picture, media_type="image/svg+xml" if as_svg else "image/png")


async def _file(request: Request) -> Response:
  name, kind = _FILES[request.scope["path"]]
  content = (importlib.resources.files(__package__) / name).read_bytes()
  return Response(content, media_type=kind)


async def _body(request: Request, most: int) -> bytes:
  """Reads a request's body, and refuses it as soon as it is known to be too long."""
  too_long = HTTPException(413, f"The upload is over the limit of {most // 10**6} MB.")
  if int(request.headers.get("content-length", 0)) > most:
    raise too_long
  content = bytearray()
  async for chunk in request.stream():
    content += chunk
    if len(content) > most:
      raise too_long
  return bytes(content)


async def _options(request: Request) -> Json:
  content = await _body(request, _MOST_JSON_BYTES)
  try:
    return json.loads(content or b"{}")
  except (ValueError, RecursionError) as error:
    raise UserError(f"The request's body is not JSON: {error}.") from error


def _json(value: Json, status: int = 200) -> Response:
  return Response(json.dumps(value), status, media_type="application/json")


async def _error(request: Request, error: Exception) -> Response:
  if isinstance(error, HTTPException):
    return _json({"error": error.detail}, error.status_code)
  if isinstance(error, UserError | ClientDisconnect):
    status = 404 if isinstance(error, UnknownPhotoError) else 400
    return _json({"error": str(error)}, status)
  return _json({"error": "The server failed on this request. Its log says why."}, 500)
