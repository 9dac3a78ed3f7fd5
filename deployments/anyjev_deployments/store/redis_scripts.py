"""The keys of the Redis store, and a Lua script for each operation that has several steps."""

from anyjev_deployments.store.base import (
    CROWDED_SHARE,
    DELETED_HISTORIES,
    DELETED_SHARE,
    FULL,
    FULL_SHARE,
    LEARNING_SHARE,
    PERSONS_VERSIONS,
    SWEPT_SHARE,
    TRAFFIC_VERSIONS,
)

PREFIX = "anyjev:1:"  # The number is the format of the keys below.

# entry:KEY is a hash, samples:KEY a list, and seen:KEY the set of those samples' state hashes. `index`
# sorts all keys by name, and `expiry` those that can expire by their time. deleted:KEY is the history of a
# deleted entry, and `deleted` lists those keys, latest first. labels:KEY sorts the labelled states by their
# numbers, and the hash notes:KEY has their fields n:STATE and f:STATE, for note and features. draws:KEY
# lists the sampled labels, each as MessagePack of [number, state, note].
#
# Routers that know neither histories nor repeats may share this Redis. So both are fields of the entry, and go
# when such a router deletes it. When it drops the samples alone, the member 'counted' goes with seen:KEY, which
# shows that the fields at:STATE (a sample's position) and repeats:POSITION are about samples that are gone.
_PRELUDE = f"""
local P = '{PREFIX}'
local key = ARGV[1]
local entry = P .. 'entry:' .. key
local samples, seen = P .. 'samples:' .. key, P .. 'seen:' .. key
local function delete(k)
  redis.call('DEL', P .. 'entry:' .. k, P .. 'samples:' .. k, P .. 'seen:' .. k)
  redis.call('UNLINK', P .. 'labels:' .. k, P .. 'notes:' .. k, P .. 'draws:' .. k)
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
local function forget_repeats(k)
  for _, field in ipairs(redis.call('HKEYS', P .. 'entry:' .. k)) do
    if field:find('^at:') or field:find('^repeats:') then redis.call('HDEL', P .. 'entry:' .. k, field) end
  end
end
local function drop_samples(k)
  redis.call('DEL', P .. 'samples:' .. k, P .. 'seen:' .. k)
  forget_repeats(k)
end
local function used_share(more_bytes)
  if collectgarbage('count') > 512 then collectgarbage() end  -- Redis 8 counts Lua's garbage as used.
  local info = redis.pcall('INFO', 'memory')
  if type(info) ~= 'string' then return 0 end
  local room = info:find('maxmemory_policy:allkeys') and 0 or tonumber(info:match('\\nmaxmemory:(%d+)') or 0)
  if MOST_BYTES > 0 and (room == 0 or MOST_BYTES < room) then room = MOST_BYTES end
  return room > 0 and (info:match('\\nused_memory:(%d+)') + (more_bytes or 0)) / room or 0
end
local function forget_deleted(most)
  local deleted = P .. 'deleted'
  while redis.call('LLEN', deleted) > (used_share() > {DELETED_SHARE} and 0 or most) do
    redis.call('DEL', P .. 'deleted:' .. redis.call('RPOP', deleted))
  end
end
"""
# It comes before every script that may add to the store. A profile is stored twice, since it is in its history.
_IF_THERE_IS_ROOM = f"""
local share = used_share(2 * #ARGV[2])
if share > {FULL_SHARE} then return redis.error_reply('OOM {FULL}') end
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
for i = 1, #ARGV / 2 do
  local k, held = ARGV[2 * i - 1], ARGV[2 * i]
  local row = redis.call('HMGET', P .. 'entry:' .. k, 'profile', 'version', 'frozen', 'progress', 'revision', 'label')
  if held ~= '' and row[1] and redis.sha1hex(row[1]) == held then row[1] = 1 end
  row[7] = redis.call('LLEN', P .. 'samples:' .. k)
  row[8] = row[6] and redis.call('ZCARD', P .. 'labels:' .. k) or 0
  rows[i] = row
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
if ARGV[5] == '1' then
  drop_samples(key)
  redis.call('HINCRBY', entry, 'revision', 1)
end
list()
return {1, version}
"""
_DELETE = f"""
if redis.call('HEXISTS', entry, 'profile') == 1 then
  redis.call('SET', P .. 'deleted:' .. key, cmsgpack.pack(whole_history()))
  redis.call('LREM', P .. 'deleted', 0, key)
  redis.call('LPUSH', P .. 'deleted', key)
end
local found = delete(key)
forget_deleted({DELETED_HISTORIES})
return found
"""
_FREEZE = "redis.call('HSET', entry, 'frozen', ARGV[2]) list(ARGV[3])"
# A sample that came without its position can be found only by its reading. If that differs, its repeats go uncounted.
_NOTE = f"""
local learns = share <= {LEARNING_SHARE}
if not learns and redis.call('EXISTS', entry) == 0 then return 1 end
if tonumber(redis.call('HGET', entry, 'revision') or 0) ~= tonumber(ARGV[3]) then return 0 end
redis.call('HSET', entry, 'progress', ARGV[2], 'revision', ARGV[3] + 1)
if #ARGV > 5 and redis.call('SADD', seen, 'counted') == 1 then forget_repeats(key) end
for i = 6, #ARGV, 3 do
  local state, packed, repeats, at = ARGV[i], ARGV[i + 1], tonumber(ARGV[i + 2]), nil
  if redis.call('SISMEMBER', seen, state) == 1 then
    at = redis.call('HGET', entry, 'at:' .. state) or redis.call('LPOS', samples, packed) or -1
  elseif learns and redis.call('LLEN', samples) < tonumber(ARGV[5]) then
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
# The entry's field `label` is the last number. Without it, any labels are of an entry that an older router deleted.
_ADD_LABELS = """
local labels, notes, draws = P .. 'labels:' .. key, P .. 'notes:' .. key, P .. 'draws:' .. key
if redis.call('HEXISTS', entry, 'label') == 0 then redis.call('UNLINK', labels, notes, draws) end
if redis.call('HSETNX', entry, 'progress', ARGV[3]) == 1 then redis.call('HINCRBY', entry, 'revision', 1) end
redis.call('HSET', entry, 'keep', 1)
for i = 4, #ARGV, 4 do
  local state, number = ARGV[i], redis.call('HINCRBY', entry, 'label', 1)
  redis.call('ZADD', labels, number, state)
  redis.call('HSET', notes, 'n:' .. state, ARGV[i + 1], 'f:' .. state, ARGV[i + 2])
  if ARGV[i + 3] == '1' then redis.call('RPUSH', draws, cmsgpack.pack({number, state, ARGV[i + 1]})) end
end
redis.call('LTRIM', draws, -ARGV[2], -1)
for _, state in ipairs(redis.call('ZRANGE', labels, 0, -1 - ARGV[2])) do
  redis.call('ZREM', labels, state)
  redis.call('HDEL', notes, 'n:' .. state, 'f:' .. state)
end
list()
"""
_LABELS = """
local rows = {}
if redis.call('HEXISTS', entry, 'label') == 0 then return rows end
local labels = P .. 'labels:' .. key
local found = redis.call('ZRANGEBYSCORE', labels, '(' .. ARGV[2], '+inf', 'WITHSCORES', 'LIMIT', 0, ARGV[3])
for i = 1, #found, 2 do
  local state = found[i]
  local held = redis.call('HMGET', P .. 'notes:' .. key, 'n:' .. state, ARGV[4] .. state)
  table.insert(rows, {tonumber(found[i + 1]), state, held[1], held[2] or ''})
end
return rows
"""
_DRAWS = """
local rows = redis.call('LRANGE', P .. 'draws:' .. key, 0, -1)
for i, packed in ipairs(rows) do rows[i] = cmsgpack.unpack(packed) end
return rows
"""
# `crowded` says that a sweep lately found nothing more to drop, and spares the next ones the search.
_SWEEP = f"""
local expiry = P .. 'expiry'
local count = math.max(redis.call('ZCOUNT', expiry, '-inf', ARGV[2]), redis.call('ZCARD', expiry) - ARGV[3])
if count > 0 then
  for _, k in ipairs(redis.call('ZRANGE', expiry, 0, count - 1)) do delete(k) end
end
if used_share() <= {CROWDED_SHARE} or redis.call('EXISTS', P .. 'crowded') == 1 then return end
forget_deleted({DELETED_HISTORIES})
local held = {{}}
for i, k in ipairs(redis.call('ZRANGE', P .. 'index', 0, -1)) do
  local day = math.floor((redis.call('HGET', P .. 'entry:' .. k, 'expires_at') or 0) / 86400)
  held[i] = {{key = k, day = day, samples = redis.call('LLEN', P .. 'samples:' .. k)}}
end
table.sort(held, function(a, b) return a.day < b.day or (a.day == b.day and a.samples < b.samples) end)
for _, one in ipairs(held) do
  if one.samples > 0 then
    drop_samples(one.key)
    if used_share() <= {SWEPT_SHARE} then return end
  end
end
for _, one in ipairs(held) do
  if redis.call('ZSCORE', expiry, one.key) and redis.call('HEXISTS', P .. 'entry:' .. one.key, 'profile') == 0 then
    delete(one.key)
    if used_share() <= {SWEPT_SHARE} then return end
  end
end
redis.pcall('SET', P .. 'crowded', 1, 'PX', 5000)
"""
_IS_CLUSTER = "return tostring(redis.pcall('INFO', 'cluster')):find('cluster_enabled:1')"
# The key is never there, so this writes nothing, and is refused where a write would be.
_USED_SHARE = "redis.call('SET', P .. 'absent', 1, 'XX') return tostring(used_share())"


def scripts(most_bytes: int | None) -> dict[str, str]:
    """Each operation's whole source."""
    adding = {"note": _NOTE, "freeze": _FREEZE, "publish": _HISTORIES + _PUBLISH, "add_labels": _ADD_LABELS}
    sources = {name: _IF_THERE_IS_ROOM + source for name, source in adding.items()} | {
        "read": _READ,
        "samples": _SAMPLES,
        "labels": _LABELS,
        "draws": _DRAWS,
        "history": _HISTORIES + "return whole_history()",
        "delete": _HISTORIES + _DELETE,
        "sweep": _SWEEP,
        "is_cluster": _IS_CLUSTER,
        "used_share": _USED_SHARE,
    }
    return {name: f"local MOST_BYTES = {most_bytes or 0}{_PRELUDE}{source}" for name, source in sources.items()}
