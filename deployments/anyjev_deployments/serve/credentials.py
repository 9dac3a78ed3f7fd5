"""The keys, and the way to Redis, as an environment gives them."""

from dataclasses import dataclass

from anyjev_deployments.http.keys import Keys
from anyjev_deployments.settings import StoreSettings


@dataclass(frozen=True, slots=True)
class Credentials:
    """Those of whoever builds the application travel with it, for routers whose environment has none.

    Serve restores a build after every restart, so they must never add to a router's own, or override them.
    """

    keys: Keys
    store: StoreSettings

    @classmethod
    def from_environment(cls) -> "Credentials":
        return cls(Keys.from_environment(), StoreSettings.from_environment())

    def or_else(self, built_with: "Credentials") -> "Credentials":
        return Credentials(self.keys or built_with.keys, self.store.or_else(built_with.store))
