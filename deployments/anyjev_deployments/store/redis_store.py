"""The store for a cluster: Redis, with a Lua script for each operation that has several steps."""

import secrets
import sys
import time
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any, TypeVar

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.commands.core import AsyncScript

from anyjev_core.errors import SetupError, UnavailableError
from anyjev_deployments.store.base import (
    DELETED_HISTORIES,
    PERSONS_VERSIONS,
    TRAFFIC_VERSIONS,
    Entry,
    Sample,
    Version,
    conflict,
)

T = TypeVar("T")

_PREFIX = "anyjev:1:"  # The number is the format of the keys below.
_TIMEOUT_S = 5.0

# entry:KEY is a hash, samples:KEY a list, and seen:KEY the set of those samples' state hashes. `index`
# sorts all keys by name, and `expiry` those that can expire by their time. deleted:KEY is the history of a
# deleted entry, and `deleted` lists those keys, latest first.
#
# Routers that know neither histories nor repeats may share this Redis. So both are fields of the entry, and go
# when such a router deletes it. When it drops the samples alone, the member 'counted' goes with seen:KEY, which
# shows that the fields at:STATE (a sample's position) and repeats:POSITION are about samples that are gone.
_PRELUDE = f"""
local P = '{_PREFIX}'
local key = ARGV[1]
local entry = P .. 'entry:' .. key
local samples, seen = P .. 'samples:' .. key, P .. 'seen:' .. key
local function delete(k)
  redis.call('UNLINK', P .. 'entry:' .. k, P .. 'samples:' .. k, P .. 'seen:' .. k)
  redis.call('ZREM', P .. 'expiry', k)
  return redis.call('ZREM', P .. 'index', k)
end
local function list(expires_at)
  redis.call('ZADD', P .. 'index', 0, key)
  if expires_at then redis.call('HSET', entry, 'expires_at', expires_at) end
  local held = redis.call('HMGET', entry, 'keep', 'frozen', 'expires_at')
  if held[1] == '1' or held[2] == '1' then
    redis.call('ZREM', P .. 'expiry', key)
  else
    redis.call('ZADD', P .. 'expiry', held[3] or 0, key)
  end
end
local function forget_repeats()
  for _, field in ipairs(redis.call('HKEYS', entry)) do
    if field:find('^at:') or field:find('^repeats:') then redis.call('HDEL', entry, field) end
  end
end
local function drop_samples()
  redis.call('UNLINK', samples, seen)
  forget_repeats()
end
"""
# A history is a MessagePack list of [version, profile, '1' if a person's, time or ''], newest first.
_HISTORIES = f"""
local function latest(newer, older)
  local kept, room = {{}}, {{['1'] = {PERSONS_VERSIONS}, ['0'] = {TRAFFIC_VERSIONS}}}
  for _, versions in ipairs({{newer, older}}) do
    for _, one in ipairs(versions) do
      room[one[3]] = room[one[3]] - 1
      if room[one[3]] >= 0 then table.insert(kept, one) end
    end
  end
  return kept
end
local function unpacked(history) return history and cmsgpack.unpack(history) or {{}} end
local function entry_history()
  local version, profile, keep, history = unpack(redis.call('HMGET', entry, 'version', 'profile', 'keep', 'history'))
  history = unpacked(history)
  if not profile or (history[1] and history[1][1] == tonumber(version)) then return history end
  return latest({{{{tonumber(version), profile, keep or '0', ''}}}}, history)
end
local function whole_history() return latest(entry_history(), unpacked(redis.call('GET', P .. 'deleted:' .. key))) end
"""
_READ = """
local rows = {}
for i, k in ipairs(ARGV) do
  rows[i] = redis.call('HMGET', P .. 'entry:' .. k, 'profile', 'version', 'frozen', 'progress', 'revision')
  rows[i][6] = redis.call('LLEN', P .. 'samples:' .. k)
end
return rows
"""
_PUBLISH = """
local held = redis.call('HMGET', entry, 'version', 'profile')
local version = tonumber(held[1] or 0)
if version ~= tonumber(ARGV[3]) then return {held[2] == ARGV[2] and 1 or 0, version} end
version = redis.call('INCR', P .. 'version')
local history = cmsgpack.pack(latest({{version, ARGV[2], ARGV[4], ARGV[6]}}, entry_history()))
redis.call('HSET', entry, 'profile', ARGV[2], 'version', version, 'history', history)
if ARGV[4] == '1' then redis.call('HSET', entry, 'keep', 1) end
if ARGV[5] == '1' then drop_samples() end
list()
return {1, version}
"""
_DELETE = f"""
if redis.call('HEXISTS', entry, 'profile') == 1 then
  redis.call('SET', P .. 'deleted:' .. key, cmsgpack.pack(whole_history()))
  redis.call('LREM', P .. 'deleted', 0, key)
  if redis.call('LPUSH', P .. 'deleted', key) > {DELETED_HISTORIES} then
    redis.call('UNLINK', P .. 'deleted:' .. redis.call('RPOP', P .. 'deleted'))
  end
end
return delete(key)
"""
_FREEZE = "redis.call('HSET', entry, 'frozen', ARGV[2]) list(ARGV[3])"
# A sample that came without its position can be found only by its reading. If that differs, its repeats go uncounted.
_NOTE = """
if tonumber(redis.call('HGET', entry, 'revision') or 0) ~= tonumber(ARGV[3]) then return 0 end
redis.call('HSET', entry, 'progress', ARGV[2], 'revision', ARGV[3] + 1)
if #ARGV > 5 and redis.call('SADD', seen, 'counted') == 1 then forget_repeats() end
for i = 6, #ARGV, 3 do
  local state, packed, repeats, at = ARGV[i], ARGV[i + 1], tonumber(ARGV[i + 2]), nil
  if redis.call('SISMEMBER', seen, state) == 1 then
    at = redis.call('HGET', entry, 'at:' .. state) or redis.call('LPOS', samples, packed) or -1
  elseif redis.call('LLEN', samples) < tonumber(ARGV[5]) then
    redis.call('SADD', seen, state)
    at, repeats = redis.call('RPUSH', samples, packed) - 1, repeats - 1
  end
  if at then
    redis.call('HSETNX', entry, 'at:' .. state, at)
    if repeats > 0 then redis.call('HINCRBY', entry, 'repeats:' .. at, repeats) end
  end
end
list(ARGV[4])
return 1
"""
_SAMPLES = """
local held, counted = redis.call('LRANGE', samples, 0, -1), redis.call('SISMEMBER', seen, 'counted') == 1
for i, packed in ipairs(held) do
  held[i] = {packed, 1 + (counted and redis.call('HGET', entry, 'repeats:' .. (i - 1)) or 0)}
end
return held
"""
_DROP_SAMPLES = """
if tonumber(redis.call('HGET', entry, 'version') or 0) ~= tonumber(ARGV[2]) then return 0 end
drop_samples()
return 1
"""
_SWEEP = """
local expiry = P .. 'expiry'
local count = math.max(redis.call('ZCOUNT', expiry, '-inf', ARGV[2]), redis.call('ZCARD', expiry) - ARGV[3])
if count > 0 then
  for _, k in ipairs(redis.call('ZRANGE', expiry, 0, count - 1)) do delete(k) end
end
"""


class RedisStore:
    def __init__(self, url: str, password: str | None) -> None:
        try:
            pool = BlockingConnectionPool.from_url(
                url,
                password=password,
                max_connections=16,
                timeout=_TIMEOUT_S,
                socket_timeout=_TIMEOUT_S,
                socket_connect_timeout=_TIMEOUT_S,
                retry=Retry(NoBackoff(), 1),  # enough to replace a connection that a restart closed
            )
            pool.make_connection()  # opens nothing, but checks the options in the URL's query
        except (ValueError, TypeError, RedisError):
            # The library's message can quote the URL, and with it the password.
            raise SetupError("the Redis URL is not of the form redis[s]://[:PASSWORD@]HOST:PORT/DB") from None
        self._redis = Redis.from_pool(pool)

        def script(source: str) -> AsyncScript:
            return self._redis.register_script(_PRELUDE + source)

        self._read, self._freeze, self._sweep = map(script, (_READ, _FREEZE, _SWEEP))
        self._note, self._samples, self._drop_samples = map(script, (_NOTE, _SAMPLES, _DROP_SAMPLES))
        self._publish, self._history, self._delete = (
            script(_HISTORIES + source) for source in (_PUBLISH, "return whole_history()", _DELETE)
        )

    async def ping(self) -> None:
        await _ask(self._redis.ping())

    async def read(self, keys: Sequence[str]) -> list[Entry]:
        rows = await _ask(self._read(args=keys)) if keys else []
        return [
            Entry(key, profile or None, int(version or 0) or None, frozen == b"1", progress or None, int(rev or 0), n)
            for key, (profile, version, frozen, progress, rev, n) in zip(keys, rows, strict=True)
        ]

    async def page(self, after: str, limit: int) -> list[Entry]:
        keys: Any = await _ask(self._redis.zrangebylex(_PREFIX + "index", f"({after}", "+", 0, limit))
        return await self.read([key.decode() for key in keys])

    async def publish(
        self, key: str, profile: bytes, replaces: int | None, *, keep: bool = True, drop_samples: bool = True
    ) -> int:
        args: list[Any] = [key, profile, replaces or 0, int(keep), int(drop_samples), time.time()]
        done, version = await _ask(self._publish(args=args))
        if not done:
            raise conflict(key, replaces, version)
        return int(version)

    async def history(self, key: str) -> list[Version]:
        rows = await _ask(self._history(args=[key]))
        return [Version(version, profile, float(at) if at else None) for version, profile, _, at in rows]

    async def delete(self, key: str) -> bool:
        return bool(await _ask(self._delete(args=[key])))

    async def freeze(self, key: str, frozen: bool, expires_at: float) -> None:
        await _ask(self._freeze(args=[key, int(frozen), expires_at]))

    async def note(
        self,
        key: str,
        progress: bytes,
        revision: int,
        samples: Mapping[bytes, Sample],
        expires_at: float,
        most: int = sys.maxsize,
    ) -> bool:
        parts = (part for state, sample in samples.items() for part in (state, *sample))
        return bool(await _ask(self._note(args=[key, progress, revision, expires_at, most, *parts])))

    async def samples(self, key: str) -> list[Sample]:
        return [Sample(*row) for row in await _ask(self._samples(args=[key]))]

    async def drop_samples(self, key: str, version: int | None) -> bool:
        return bool(await _ask(self._drop_samples(args=[key, version or 0])))

    async def sweep(self, now: float, most: int) -> None:
        await _ask(self._sweep(args=["", now, most]))

    async def lease(self, key: str, version: int | None, seconds: float) -> bool:
        return bool(await _ask(self._redis.set(f"{_PREFIX}lease:{key}:{version}", 1, nx=True, px=int(seconds * 1000))))

    async def secret(self) -> bytes:
        await _ask(self._redis.set(_PREFIX + "secret", secrets.token_bytes(32), nx=True))
        secret: Any = await _ask(self._redis.get(_PREFIX + "secret"))
        return bytes(secret)

    async def close(self) -> None:
        await self._redis.aclose()


async def _ask(command: Awaitable[T]) -> T:
    try:
        return await command
    except (RedisError, OSError) as error:
        raise UnavailableError(f"cannot use Redis: {error or type(error).__name__}") from None
