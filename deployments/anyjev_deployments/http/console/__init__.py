"""The page at `/`. It holds no data itself: its script calls the API with the key that the person types."""

from functools import partial
from html import escape
from importlib.resources import files

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response

_FILES = {
    "/": ("index.html", "text/html"),
    "/console.js": ("console.js", "text/javascript"),
    "/console.css": ("console.css", "text/css"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def add_console(app: FastAPI) -> None:
    for path in _FILES:
        app.add_route(path, partial(console_file, path), include_in_schema=False)


async def console_file(path: str, request: Request) -> Response:
    name, media_type = _FILES[path]
    text = files(__name__).joinpath(name).read_text(encoding="utf-8")
    base = escape(request.scope.get("root_path", "").rstrip("/"))  # the application's route prefix
    return Response(text.replace('<base href="/">', f'<base href="{base}/">'), headers=_HEADERS, media_type=media_type)
