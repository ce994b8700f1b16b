-- The learner sets fields of its state: its ledger, its progress, the rules or the gate.
-- With a version, it also moves the version key, and caches the version's parts if they are given.
if not holds_lease(ARGV[1]) then return DEPOSED end
run_even_when_full()
local fields = tonumber(ARGV[2])
for i = 3, 2 + fields, 2 do redis.call('HSET', state, ARGV[i], ARGV[i + 1]) end

local at = 3 + fields
local number, key = ARGV[at], control('version')
if number and tonumber(number) > tonumber(redis.call('HGET', key, 'number') or -1) then
  local keep, cache, cached = tonumber(ARGV[at + 5]), control('cache'), control('cached')
  if keep > 0 then
    redis.call('HSET', cache, number .. ':acting', ARGV[at + 6], number .. ':rest', ARGV[at + 7])
    redis.call('RPUSH', cached, number)
  end
  while redis.call('LLEN', cached) > keep do
    local old = redis.call('LPOP', cached)
    redis.call('HDEL', cache, old .. ':acting', old .. ':rest')
  end
  redis.call('HSET', key, 'number', number, 'epoch', ARGV[at + 1], 'update', ARGV[at + 2],
    'acting', ARGV[at + 3], 'rest', ARGV[at + 4], 'at', int(now_ms()))
end
return int(count(tally, 'produced'))
