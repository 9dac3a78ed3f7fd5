"""One decision over either transport: checked, sent, retried and parsed."""

from collections.abc import Mapping
from typing import Any, Literal, Protocol, TypedDict

from pydantic import ValidationError

from anyjev_cluster.clients.http import HttpTransport, cluster_url, with_retries
from anyjev_core.errors import InvalidRequestError, problems_of
from anyjev_core.messages import DecideRequest, DecideResponse
from anyjev_core.questions import Content, Question

Questions = Mapping[str, Question | Mapping[str, Any]]


class Overrides(TypedDict, total=False):
    rotations: Literal["auto", "all"] | int
    prior_strength: Literal["auto"] | float


class _Transport(Protocol):
    async def decide(self, body: dict[str, Any]) -> Any: ...

    async def close(self) -> None: ...


class Caller:
    def __init__(self, url: str | None, api_key: str | None, model: str, timeout: float | None, retries: int) -> None:
        self._model = model
        self._retries = retries
        self._transport: _Transport
        if (url := cluster_url(url)).startswith("ray://"):
            from anyjev_cluster.clients.ray_client import RayTransport  # An HTTP client needs no Ray.

            self._transport = RayTransport(url, timeout)
        else:
            self._transport = HttpTransport(url, api_key, timeout)

    async def decide(
        self, state: Content, questions: Questions, overrides: Overrides, patient: bool = True
    ) -> DecideResponse:
        fields = {"model": self._model, "state": state, "questions": questions, "x_anyjev": overrides}
        try:
            body = DecideRequest.model_validate(fields).model_dump(mode="json")
            body["x_anyjev"] = dict(overrides)
        except ValidationError as error:
            raise InvalidRequestError(problems_of(error, ["body"])) from None
        reply = await with_retries(lambda: self._transport.decide(body), self._retries, patient)
        return DecideResponse.model_validate(reply)

    async def aclose(self) -> None:
        await self._transport.close()
