"""What a router asks of a store. Each operation is atomic, and safe to repeat."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from anyjev_core.errors import VersionConflictError


@dataclass(frozen=True, slots=True)
class Entry:
    """What is stored under one profile key. The store does not look inside the JSON."""

    key: str
    profile: bytes | None = None
    version: int | None = None
    frozen: bool = False
    progress: bytes | None = None
    revision: int = 0
    """Counts the writes of `progress`."""
    samples: int = 0


class Store(Protocol):
    """Every method raises `UnavailableError` if the store does not answer."""

    async def ping(self) -> None: ...

    async def read(self, keys: Sequence[str]) -> list[Entry]:
        """One entry for each key; an empty one where nothing is stored."""

    async def page(self, after: str, limit: int) -> list[Entry]:
        """The entries whose keys sort next after `after`."""

    async def publish(
        self, key: str, profile: bytes, replaces: int | None, *, keep: bool = True, drop_samples: bool = True
    ) -> int:
        """Store a profile if the current version is `replaces`, or raise `VersionConflictError`.

        Versions come from one counter for the whole store, so none ever repeats. With `keep`, the entry
        no longer expires.
        """

    async def delete(self, key: str) -> bool:
        """Remove the entry and its samples, and say whether there was one."""

    async def freeze(self, key: str, frozen: bool, expires_at: float) -> None:
        """Set the flag, and put off the expiry. A frozen entry does not expire at all."""

    async def note(
        self, key: str, progress: bytes, revision: int, samples: Mapping[bytes, bytes], expires_at: float
    ) -> bool:
        """If `progress` is still at `revision`, replace it, append the samples whose state hashes are new,
        and put off the entry's expiry."""

    async def samples(self, key: str, start: int, stop: int) -> list[bytes]:
        """A slice of the samples, in the order in which they came."""

    async def sweep(self, now: float, most: int) -> None:
        """Delete the entries that have expired, then those next to expire until `most` are left."""

    async def lease(self, key: str, version: int | None, seconds: float) -> bool:
        """The right to work out what follows `version`. One caller gets it for that many seconds."""

    async def secret(self) -> bytes:
        """A random value that is the same for every router of this store."""

    async def close(self) -> None: ...


def conflict(key: str, replaces: int | None, found: int | None) -> VersionConflictError:
    return VersionConflictError(
        f"the version of profile {key} is {found or 'null'}, not {replaces or 'null'}; read it and try again"
    )
