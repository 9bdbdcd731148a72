"""The playground's files. They contain no server data, so they need no API key."""

from pathlib import Path

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from sharpserve.server.http.router import create_router

router = create_router()

_DIRECTORY = Path(__file__).parent.parent / "playground"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# The page may load only its own files and call only this server. No script can turn a string into markup.
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _CONTENT_SECURITY_POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}

STATIC_FILES = {
    "/" if file.name == "index.html" else f"/playground/{file.name}": file
    for file in _DIRECTORY.iterdir()
    if file.suffix in _MEDIA_TYPES
}


@router.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
@router.api_route("/playground/{name}", methods=["GET", "HEAD"], include_in_schema=False)
def send_file(request: Request) -> Response:
    file = STATIC_FILES.get(request.scope["path"])
    if file is None:
        raise HTTPException(404)
    return Response(file.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])
