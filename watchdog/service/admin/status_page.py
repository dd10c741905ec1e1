"""Serves the status page and the runbook, with no build step and nothing from another host."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Response

from . import runbook

_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # A second line of defence: even if a model's text became markup, none of it could run.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def router() -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    folder = Path(__file__).with_name("static")
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix in _TYPES}

    # The file is a copy of docs/runbook.md, so that the wheel has it.
    runbook_page = runbook.render((folder / "runbook.md").read_text(encoding="utf-8"))

    @routes.get("/runbook")
    async def read_runbook() -> Response:
        return Response(runbook_page, headers=_HEADERS, media_type="text/html")

    @routes.get("/")
    @routes.get("/static/{name}")
    async def static(name: str = "index.html") -> Response:
        if name not in files:
            raise HTTPException(404)
        return Response(files[name], headers=_HEADERS, media_type=_TYPES[Path(name).suffix])

    return routes
