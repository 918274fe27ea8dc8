"""Accepts only requests that carry the token and that address this machine by a loopback name."""

import re
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Any port is allowed, for SSH tunnels. Other host names are refused, to prevent DNS rebinding.
_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_LONGEST_BODY = 4096
_NO_TOKEN = "Open the URL that mmgp has printed, with its token. The command `mmgp dashboard` prints it again."
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-cache, private",
}


class Guard:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await (self._intercept(Request(scope)) or self._app)(scope, receive, send_with_headers)

    def _intercept(self, request: Request) -> Response | None:
        headers = request.headers
        host, length = headers.get("host", ""), headers.get("content-length", "0")
        if not _HOST.fullmatch(host):
            return PlainTextResponse("The dashboard answers only as localhost or 127.0.0.1.", 403)
        if headers.get("origin", f"http://{host}").lower() != f"http://{host}".lower():
            return PlainTextResponse("The dashboard does not answer other sites.", 403)
        cookie = f"mmgp-{host.rpartition(':')[2].strip('[]')}"  # A browser shares cookies between a host's ports.
        in_url = request.query_params.get("token", "")
        scheme, _, credentials = headers.get("authorization", "").rpartition(" ")
        given = (
            in_url,
            request.cookies.get(cookie, ""),
            credentials if scheme.strip().lower() in ("bearer", "") else "",
        )
        if not any(map(self._is_right, given)):
            return PlainTextResponse(_NO_TOKEN, 401)
        if "transfer-encoding" in headers or not length.isdecimal() or int(length) > _LONGEST_BODY:
            return PlainTextResponse(f"A request must give its length, which is at most {_LONGEST_BODY} bytes.", 413)
        if request.scope["path"] == "/" and self._is_right(in_url):
            response = RedirectResponse("/", 303)
            response.set_cookie(cookie, self._token, httponly=True, samesite="lax")
            return response
        return None

    def _is_right(self, given: str) -> bool:
        return secrets.compare_digest(given.encode(errors="replace"), self._token.encode())
