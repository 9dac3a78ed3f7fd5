"""Gives every response an id, which the log lines of its request also carry."""

import re
import uuid

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SAFE = re.compile(r"[\w.-]{1,64}", re.ASCII)


class RequestId:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Serve's proxy sets this header, to the caller's own value if there is one, and logs under it.
        given = dict(scope.get("headers", ())).get(b"x-request-id", b"").decode("latin-1")
        scope["request_id"] = request_id = given if _SAFE.fullmatch(given) else str(uuid.uuid4())

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-typesafe-request-id", request_id.encode())]
            await send(message)

        await self._app(scope, receive, send_with_id)
