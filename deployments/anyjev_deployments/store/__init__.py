"""Where routers share what is known about each question. It never holds a state's text."""

import os

from anyjev_deployments.settings import StoreSettings
from anyjev_deployments.store.base import Store
from anyjev_deployments.store.redis_store import RedisStore
from anyjev_deployments.store.sqlite_store import SqliteStore


def redis_url(settings: StoreSettings) -> str | None:
    return settings.redis_url.get_secret_value() if settings.redis_url else os.environ.get("ANYJEV_REDIS_URL")


def open_store(settings: StoreSettings) -> Store:
    """Connects on first use, so a router can start while its store is down."""
    if url := redis_url(settings):
        return RedisStore(url)
    return SqliteStore(settings.data_dir.expanduser() / "store.sqlite3")
