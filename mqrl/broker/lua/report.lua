-- The learner sets fields of its state: its ledger, its progress, the rules or the gate.
-- With a version, it also moves the version key, and caches the version's parts if they are given.
if not holds_lease(ARGV[1]) then return DEPOSED end
run_even_when_full()
local fields = tonumber(ARGV[2])
for i = 3, 2 + fields, 2 do
  local sender = string.match(ARGV[i], '^drops:(.*)')
  redis.call('HSET', sender and control('drops') or state, sender or ARGV[i], ARGV[i + 1])
end

local cache, cached = control('cache'), control('cached')
local function shrink_cache(keep)
  while redis.call('LLEN', cached) > keep do
    local old = redis.call('LPOP', cached)
    redis.call('HDEL', cache, old .. ':acting', old .. ':rest', old .. ':acting:crc', old .. ':rest:crc')
  end
end

-- A run is reported as finished only once its last version is in the store.
for i = 3, 2 + fields, 2 do
  if ARGV[i] == 'gate' and ARGV[i + 1] == 'finished' then shrink_cache(0) end
end

local at = 3 + fields
local number, key = ARGV[at], control('version')
if number and tonumber(number) > tonumber(redis.call('HGET', key, 'number') or -1) then
  local keep = tonumber(ARGV[at + 5])
  if keep > 0 then
    redis.call('HSET', cache, number .. ':acting', ARGV[at + 6], number .. ':acting:crc', ARGV[at + 7],
      number .. ':rest', ARGV[at + 8], number .. ':rest:crc', ARGV[at + 9])
    redis.call('RPUSH', cached, number)
  end
  shrink_cache(keep)
  redis.call('HSET', key, 'number', number, 'epoch', ARGV[at + 1], 'update', ARGV[at + 2],
    'acting', ARGV[at + 3], 'rest', ARGV[at + 4], 'at', int(now_ms()))
end
return int(count(tally, 'produced'))
