"""The store for one machine: a SQLite file that all its routers open."""

import asyncio
import secrets
import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from anyjev_core.errors import UnavailableError
from anyjev_deployments.store.base import Entry, conflict

T = TypeVar("T")
Db = sqlite3.Connection

_FORMAT = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS store (id INTEGER PRIMARY KEY CHECK (id = 1), version INTEGER, secret BLOB);
CREATE TABLE IF NOT EXISTS entries (
    key TEXT PRIMARY KEY, profile BLOB, version INTEGER, frozen INTEGER NOT NULL DEFAULT 0, progress BLOB,
    revision INTEGER NOT NULL DEFAULT 0, keep INTEGER NOT NULL DEFAULT 0,
    expires_at REAL NOT NULL DEFAULT 0, leased_until REAL NOT NULL DEFAULT 0
);
CREATE INDEX IF NOT EXISTS expiry ON entries (expires_at) WHERE NOT keep AND NOT frozen;
CREATE TABLE IF NOT EXISTS samples (
    id INTEGER PRIMARY KEY, key TEXT NOT NULL REFERENCES entries ON DELETE CASCADE,
    state BLOB NOT NULL, sample BLOB NOT NULL, UNIQUE (key, state)
);
PRAGMA user_version = {_FORMAT};
COMMIT;
"""
_SELECT = """SELECT key, CAST(profile AS BLOB), version, frozen, CAST(progress AS BLOB), revision,
    (SELECT count(*) FROM samples WHERE samples.key = entries.key) FROM entries"""
_EXPIRING = "FROM entries WHERE NOT keep AND NOT frozen"


class SqliteStore:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._db: Db | None = None
        self._thread = ThreadPoolExecutor(1)

    async def ping(self) -> None:
        await self._run(lambda db: db.execute("SELECT version FROM store").fetchall(), write=False)

    async def read(self, keys: Sequence[str]) -> list[Entry]:
        def read(db: Db) -> list[Entry]:
            rows = ((key, db.execute(f"{_SELECT} WHERE key = ?", [key]).fetchone()) for key in keys)
            return [_entry(*row) if row else Entry(key) for key, row in rows]

        return await self._run(read, write=False)

    async def page(self, after: str, limit: int) -> list[Entry]:
        query = f"{_SELECT} WHERE key > ? ORDER BY key LIMIT ?"
        return await self._run(lambda db: [_entry(*row) for row in db.execute(query, [after, limit])], write=False)

    async def publish(
        self, key: str, profile: bytes, replaces: int | None, *, keep: bool = True, drop_samples: bool = True
    ) -> int:
        def publish(db: Db) -> int:
            _create(db, key)
            found, held = db.execute("SELECT version, profile FROM entries WHERE key = ?", [key]).fetchone()
            if (found or 0) != (replaces or 0):
                if held == profile:
                    return int(found)
                raise conflict(key, replaces, found)
            ((version,),) = db.execute("UPDATE store SET version = version + 1 RETURNING version").fetchall()
            db.execute(
                "UPDATE entries SET profile = ?, version = ?, keep = ?, leased_until = 0 WHERE key = ?",
                [profile, version, keep, key],
            )
            if drop_samples:
                db.execute("DELETE FROM samples WHERE key = ?", [key])
            return int(version)

        return await self._run(publish)

    async def delete(self, key: str) -> bool:
        return await self._run(lambda db: db.execute("DELETE FROM entries WHERE key = ?", [key]).rowcount > 0)

    async def freeze(self, key: str, frozen: bool, expires_at: float) -> None:
        def freeze(db: Db) -> None:
            _create(db, key)
            db.execute("UPDATE entries SET frozen = ?, expires_at = ? WHERE key = ?", [frozen, expires_at, key])

        await self._run(freeze)

    async def note(
        self, key: str, progress: bytes, revision: int, samples: Mapping[bytes, bytes], expires_at: float
    ) -> bool:
        def note(db: Db) -> bool:
            if not revision:
                _create(db, key)
            update = db.execute(
                "UPDATE entries SET progress = ?, revision = revision + 1, expires_at = ? "
                "WHERE key = ? AND revision = ?",
                [progress, expires_at, key, revision],
            )
            if update.rowcount:
                rows = [(key, state, sample) for state, sample in samples.items()]
                db.executemany("INSERT OR IGNORE INTO samples (key, state, sample) VALUES (?, ?, ?)", rows)
            return update.rowcount > 0

        return await self._run(note)

    async def samples(self, key: str, start: int, stop: int) -> list[bytes]:
        query = "SELECT sample FROM samples WHERE key = ? ORDER BY id LIMIT ? OFFSET ?"
        return await self._run(
            lambda db: [sample for (sample,) in db.execute(query, [key, stop - start, start])], write=False
        )

    async def sweep(self, now: float, most: int) -> None:
        surplus = f"SELECT key {_EXPIRING} ORDER BY expires_at DESC LIMIT -1 OFFSET ?"
        query = f"DELETE {_EXPIRING} AND (expires_at <= ? OR key IN ({surplus}))"
        await self._run(lambda db: db.execute(query, [now, most]).rowcount)

    async def lease(self, key: str, version: int | None, seconds: float) -> bool:
        query = "UPDATE entries SET leased_until = ? WHERE key = ? AND version IS ? AND leased_until <= ?"
        now = time.time()
        return await self._run(lambda db: db.execute(query, [now + seconds, key, version, now]).rowcount > 0)

    async def secret(self) -> bytes:
        return await self._run(lambda db: bytes(db.execute("SELECT secret FROM store").fetchone()[0]), write=False)

    async def close(self) -> None:
        if db := self._db:
            self._db = None
            await asyncio.get_running_loop().run_in_executor(self._thread, db.close)

    async def _run(self, operation: Callable[[Db], T], write: bool = True) -> T:
        def in_transaction() -> T:
            self._db = db = self._db or self._connect()
            with db:
                db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                return operation(db)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, in_transaction)
        except (sqlite3.Error, OSError) as error:
            raise UnavailableError(f"cannot use the store {self._path}: {error}") from None

    def _connect(self) -> Db:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        db = sqlite3.connect(self._path, isolation_level=None, timeout=5)
        (found,) = db.execute("PRAGMA user_version").fetchone()
        if found > _FORMAT:
            db.close()
            raise sqlite3.DatabaseError(f"it has format {found} and this release reads {_FORMAT}; upgrade")
        _use_write_ahead_log(db)
        db.executescript("PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;")
        db.executescript(_SCHEMA)
        db.execute("INSERT OR IGNORE INTO store VALUES (1, 0, ?)", [secrets.token_bytes(32)])
        return db


def _use_write_ahead_log(db: Db) -> None:
    """When two routers open a new file together, SQLite refuses this to one of them and does not wait."""
    for tries_left in reversed(range(100)):
        try:
            db.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or not tries_left:
                raise
            time.sleep(0.02)


def _create(db: Db, key: str) -> None:
    db.execute("INSERT OR IGNORE INTO entries (key) VALUES (?)", [key])


def _entry(key: str, profile: bytes | None, version: int | None, frozen: int, *rest: Any) -> Entry:
    return Entry(key, profile, version, bool(frozen), *rest)
