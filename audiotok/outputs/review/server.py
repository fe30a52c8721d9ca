"""Serve the review page on 127.0.0.1, to that page alone.

Any website that the user visits can make the browser send requests to this machine. So a request is refused if its Host
header is not this machine, or if the browser says that another site caused it.
"""

import socket
import unicodedata
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import uvicorn
from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import AfterValidator, BaseModel, Field

from audiotok.errors import AudiotokError
from audiotok.ingest.edits.save_edits import CellChange, EditConflict
from audiotok.io.scratch import scratch_folder
from audiotok.outputs.review.clip_audio import AudioKind
from audiotok.outputs.review.clip_index import ClipQuery
from audiotok.outputs.review.review_session import ReviewConfig, ReviewSession, VersionReplaced

HOST = "127.0.0.1"
MAX_TEXT_CHARACTERS = 100_000
_LOCAL_NAMES = (HOST, "localhost")  # Any port will do, since an SSH tunnel may change it.
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; media-src blob:; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}

_Text = Annotated[str, Field(max_length=MAX_TEXT_CHARACTERS), AfterValidator(str.strip)]


def _speaker_name(name: str) -> str:
    if not name:
        raise ValueError("a speaker needs a name")
    return unicodedata.normalize("NFC", name)  # as the edits file is read


class RequestedChange(BaseModel):
    id: _Text
    field: Literal["action", "text", "speaker"]
    old: str | None
    new: _Text | None

    def to_cell_change(self) -> CellChange:
        new = _speaker_name(self.new) if self.new and self.field == "speaker" else self.new
        return CellChange(self.id, self.field, self.old, new or None)


class RenameRequest(BaseModel):
    old: str
    new: Annotated[_Text, AfterValidator(_speaker_name)]


def is_from_own_page(request: Request) -> bool:
    """Return True unless the request is for another host, or another site caused it. A link to the page is allowed."""
    host = request.headers.get("host", "")
    if host.partition(":")[0] not in _LOCAL_NAMES:  # Another site may have pointed its own name at this machine.
        return False
    if request.headers.get("origin", f"http://{host}") != f"http://{host}":
        return False
    if request.method != "GET" and not request.headers.get("content-type", "").startswith("application/json"):
        return False  # A form on another site can send only other types.
    opens_page = (
        request.method == "GET" and request.url.path == "/" and request.headers.get("sec-fetch-dest") == "document"
    )
    return opens_page or request.headers.get("sec-fetch-site", "none") in ("same-origin", "none")


def create_app(session: ReviewSession) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.middleware("http")
    async def guard(request: Request, respond: Callable[[Request], Awaitable[Response]]) -> Response:
        if is_from_own_page(request):
            response = await respond(request)
        else:
            response = JSONResponse({"error": "Only the review page itself may ask this server."}, 403)
        response.headers.update(_SECURITY_HEADERS)
        return response

    @app.exception_handler(AudiotokError)
    @app.exception_handler(OSError)
    def report_error(_request: Request, error: Exception) -> Response:
        status = 409 if isinstance(error, EditConflict | VersionReplaced) else 400
        return JSONResponse({"error": str(error).encode(errors="replace").decode()}, status)

    @app.exception_handler(RequestValidationError)
    def report_bad_request(_request: Request, error: RequestValidationError) -> Response:
        problem = error.errors()[0]
        return JSONResponse({"error": f"{problem['loc'][-1]}: {problem['msg']}."}, 400)

    @app.get("/api/overview")
    def overview() -> Any:
        return session.overview()

    @app.get("/api/search")
    def search(query: Annotated[ClipQuery, Query()]) -> Any:
        return session.search(query)

    @app.get("/api/clips")
    def clips(version: int, position: Annotated[list[int], Query(default_factory=list)]) -> Any:
        return session.clips_at(version, position)

    @app.get("/api/histogram")
    def histogram(score: str) -> Any:
        return session.histogram(score)

    @app.get("/api/audio")
    def audio(version: int, position: int, kind: AudioKind = "clip") -> Response:
        return Response(session.wav(version, position, kind), media_type="audio/wav")

    @app.post("/api/edits")
    def save(requested: list[RequestedChange]) -> Any:
        changes = [change.to_cell_change() for change in requested]
        session.save(changes)
        return [change._asdict() for change in changes]

    @app.post("/api/rename")
    def rename(names: RenameRequest) -> Any:
        return [change._asdict() for change in session.rename_speaker(names.old, names.new)]

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


def serve_review(config: ReviewConfig, port: int, on_ready: Callable[[str], object]) -> None:
    """Serve the page until the process is interrupted. `on_ready` gets its URL. A `port` of 0 takes any free one."""
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise AudiotokError(f"Port {port} cannot be used ({error.strerror}). Choose another with --port.") from error
    with listener, scratch_folder() as scratch:
        app = create_app(ReviewSession(config, scratch))
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1))
        on_ready(f"http://{HOST}:{listener.getsockname()[1]}/")
        server.run([listener])
