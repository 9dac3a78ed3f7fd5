"""What a person runs. `Client` and `AsyncClient` are the public names."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anyjev_cluster.clients.client import AsyncClient, Client

__all__ = ["AsyncClient", "Client"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `anyjev-cluster --help` loads none of it.
    if name in __all__:
        from anyjev_cluster.clients import client

        return getattr(client, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
