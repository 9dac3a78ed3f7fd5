"""The store for a cluster: Redis, with a Lua script for each operation that has several steps."""

import secrets
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any, TypeVar

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from anyjev_core.errors import SetupError, UnavailableError
from anyjev_deployments.store.base import Entry, conflict

T = TypeVar("T")

_PREFIX = "anyjev:1:"  # The number is the format of the keys below.
_TIMEOUT_S = 5.0

# entry:KEY is a hash, samples:KEY a list, and seen:KEY the set of those samples' state hashes. `index`
# sorts all keys by name, and `expiry` those that can expire by their time.
_PRELUDE = f"""
local P = '{_PREFIX}'
local key = ARGV[1]
local entry = P .. 'entry:' .. key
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
redis.call('HSET', entry, 'profile', ARGV[2], 'version', version, 'keep', ARGV[4])
if ARGV[5] == '1' then redis.call('UNLINK', P .. 'samples:' .. key, P .. 'seen:' .. key) end
list()
return {1, version}
"""
_FREEZE = "redis.call('HSET', entry, 'frozen', ARGV[2]) list(ARGV[3])"
_NOTE = """
if tonumber(redis.call('HGET', entry, 'revision') or 0) ~= tonumber(ARGV[3]) then return 0 end
redis.call('HSET', entry, 'progress', ARGV[2], 'revision', ARGV[3] + 1)
for i = 5, #ARGV, 2 do
  if redis.call('SADD', P .. 'seen:' .. key, ARGV[i]) == 1 then
    redis.call('RPUSH', P .. 'samples:' .. key, ARGV[i + 1])
  end
end
list(ARGV[4])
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
        sources = (_READ, _PUBLISH, "return delete(key)", _FREEZE, _NOTE, _SWEEP)
        self._read, self._publish, self._delete, self._freeze, self._note, self._sweep = (
            self._redis.register_script(_PRELUDE + source) for source in sources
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
        done, version = await _ask(self._publish(args=[key, profile, replaces or 0, int(keep), int(drop_samples)]))
        if not done:
            raise conflict(key, replaces, version)
        return int(version)

    async def delete(self, key: str) -> bool:
        return bool(await _ask(self._delete(args=[key])))

    async def freeze(self, key: str, frozen: bool, expires_at: float) -> None:
        await _ask(self._freeze(args=[key, int(frozen), expires_at]))

    async def note(
        self, key: str, progress: bytes, revision: int, samples: Mapping[bytes, bytes], expires_at: float
    ) -> bool:
        pairs = (part for pair in samples.items() for part in pair)
        return bool(await _ask(self._note(args=[key, progress, revision, expires_at, *pairs])))

    async def samples(self, key: str, start: int, stop: int) -> list[bytes]:
        samples: Any = await _ask(self._redis.lrange(f"{_PREFIX}samples:{key}", start, stop - 1))
        return list(samples)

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
