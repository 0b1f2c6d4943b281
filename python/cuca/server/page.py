"""The chat page: the files in `static/`, and the policy that confines them.

The page is a client like any other. It holds nothing secret, so it needs no key, and it asks its
user for one when the API does.
"""

from __future__ import annotations

import hashlib
from functools import cache
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from cuca.protocols import ApiError
from cuca.server.access import Access
from cuca.server.post import refusal

_FOLDER = Path(__file__).with_name("static")
# Not `mimetypes`, which on Windows reads the registry, where scripts are often text/plain.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
# Prism's components go out as one script, each after those that it extends.
_PRISM = (
    *("core", "markup", "css", "clike", "javascript", "typescript", "c", "cpp", "csharp", "java"),
    *("go", "rust", "python", "bash", "sql", "json", "yaml", "toml", "diff"),
)
# The last defence, should a reply get past the Markdown renderer and the sanitiser.
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",  # the user's attachments; no image is ever fetched
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types dompurify",  # only the sanitiser may turn a string into elements
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",  # or a link's host would be looked up before any click
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",  # checked against the ETag, so an upgrade shows at once
}


@cache
def _files() -> dict[str, tuple[bytes, str, str]]:
    """Each file's bytes, type and ETag, by its name in a URL. No request reaches the disk."""
    paths = (path for path in _FOLDER.rglob("*") if path.suffix in _TYPES)
    files = {path.relative_to(_FOLDER).as_posix(): path.read_bytes() for path in paths}
    files["prism.js"] = b";\n".join(files.pop(f"vendor/prism/prism-{n}.min.js") for n in _PRISM)
    return {
        name: (data, _TYPES[Path(name).suffix], f'"{hashlib.sha256(data).hexdigest()[:32]}"')
        for name, data in files.items()
    }


def page_routes(access: Access) -> list[Route]:
    """The page's own URLs are relative, so it works wherever the application is mounted."""

    async def get(request: Request) -> Response:
        try:
            access.check(request.scope, needs_key=False)
        except ApiError as error:
            return refusal(error, "")
        if (file := _files().get(request.path_params.get("name", "index.html"))) is None:
            raise HTTPException(404)
        data, kind, tag = file
        headers = {**_HEADERS, "etag": tag}
        if request.headers.get("if-none-match") == tag:
            return Response(None, 304, headers)
        return Response(data, 200, headers, kind)

    return [Route("/", get), Route("/page/{name:path}", get)]
