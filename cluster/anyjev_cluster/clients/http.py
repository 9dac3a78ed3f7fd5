"""Requests over HTTP, with typed errors and retries."""

import asyncio
import json
import os
import random
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any, TypeVar

import httpx

from anyjev_core import errors
from anyjev_core.errors import AnyJevError, DeadlineError, InvalidRequestError, SetupError, UnavailableError

T = TypeVar("T")

DEFAULT_URL = "http://127.0.0.1:8000"

_BY_TYPE = {
    kind.error_type: kind
    for kind in vars(errors).values()
    if isinstance(kind, type) and issubclass(kind, AnyJevError) and kind is not InvalidRequestError
}
_MOST_PAUSE_S = 60.0


def cluster_url(url: str | None) -> str:
    return url or os.environ.get("ANYJEV_URL") or DEFAULT_URL


async def with_retries(attempt: Callable[[], Awaitable[T]], retries: int, patient: bool = False) -> T:
    """Try again while the cluster is unavailable. With `patient`, a full queue uses up no retry."""
    for failures in count():
        try:
            return await attempt()
        except UnavailableError as error:
            if not (patient and isinstance(error, errors.OverloadedError)) and (retries := retries - 1) < 0:
                raise
            pause = max(error.retry_after or 0, min(0.25 * 2 ** min(failures, 5), 5))
            await asyncio.sleep(min(pause, _MOST_PAUSE_S) * random.uniform(1, 1.25))
    raise AssertionError


class HttpTransport:
    def __init__(self, url: str, api_key: str | None, timeout: float | None) -> None:
        key = (api_key or os.environ.get("ANYJEV_API_KEY", "")).strip()
        if not (key.isascii() and key.isprintable()):
            raise SetupError("the API key may hold only printable ASCII characters")
        try:
            base = httpx.URL(url)
            if base.scheme not in ("http", "https") or not base.host:
                raise httpx.InvalidURL(url)
        except httpx.InvalidURL:
            raise SetupError(f"the cluster's URL must look like {DEFAULT_URL}") from None
        self._shown = str(base.copy_with(userinfo=b""))
        self._http = httpx.AsyncClient(
            base_url=base,
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=httpx.Timeout(timeout, connect=10),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=256),
            trust_env=base.host not in ("127.0.0.1", "localhost", "::1"),  # No proxy serves this machine.
        )

    async def decide(self, body: dict[str, Any]) -> Any:
        return await self.request("POST", "/v1/systemone", body)

    async def request(self, method: str, path: str, body: object = None, **query: str) -> Any:
        content = None if body is None else json.dumps(body, ensure_ascii=False).encode()
        try:
            response = await self._http.request(method, path, content=content, params=query or None)
        except httpx.ReadTimeout:
            raise DeadlineError(f"no answer from {self._shown} within the client's timeout") from None
        except httpx.TransportError as error:
            raise UnavailableError(
                f"cannot reach a cluster at {self._shown} ({type(error).__name__}); start one with "
                "`anyjev-cluster serve`, or give its URL"
            ) from None
        if not response.is_success:
            raise _error_of(response)
        try:
            return response.json() if response.content else None
        except ValueError:
            raise AnyJevError(f"{self._shown} did not answer with JSON; is it an anyjev cluster?") from None

    async def close(self) -> None:
        await self._http.aclose()


def _error_of(response: httpx.Response) -> AnyJevError:
    try:
        detail = response.json()["detail"]
        if isinstance(detail, list):
            return InvalidRequestError(detail)
        error = _BY_TYPE.get(detail["error_type"], AnyJevError)(detail["message"])
    except (ValueError, KeyError, TypeError):
        # From a proxy or a load balancer, or from Serve about a router that died.
        passing = response.status_code in (408, 429) or response.status_code >= 500
        error = (UnavailableError if passing else AnyJevError)(f"HTTP {response.status_code}: {response.text[:200]}")
    if isinstance(error, UnavailableError) and (wait := response.headers.get("retry-after", "")).isdecimal():
        error.retry_after = int(wait)
    return error
