-- Registers a worker or keeps it alive, and keeps or finds its slot. Replies {verdict, slot, the time, the
-- milliseconds until the next heartbeat}.
local worker, about, ttl_ms = ARGV[1], ARGV[2], tonumber(ARGV[3])
local slot, lowest_slot = tonumber(ARGV[4]), tonumber(ARGV[5]) -- -1: none yet; none wanted
local seq, steps, heard_ms = tonumber(ARGV[6]), tonumber(ARGV[7]), tonumber(ARGV[8])
run_even_when_full()
local now, pace, slots = now_ms(), pace_ms(), inbound('slots')
if seq > 0 and may_be_forgotten(worker, heard_ms, now) then return { 'forgotten', -1, int(now), pace } end
redis.call('ZADD', inbound('alive'), alive_until(now, ttl_ms, pace), worker)
redis.call('HSET', inbound('workers'), worker, about)
advance_sender(worker, seq, steps)
reap(now)

-- No two workers share a slot, so a range has no gap if it holds as many as it is long.
local function lowest_free()
  local low, high = lowest_slot, lowest_slot + redis.call('ZCARD', slots)
  while low < high do
    local middle = math.floor((low + high) / 2)
    if redis.call('ZCOUNT', slots, low, middle) > middle - low then low = middle + 1 else high = middle end
  end
  return low
end

local held = redis.call('ZSCORE', slots, worker)
if lowest_slot >= 0 and not held then
  if slot >= 0 and redis.call('ZCOUNT', slots, slot, slot) > 0 then return { 'replaced', -1, int(now), pace } end
  held = slot >= 0 and slot or lowest_free()
  redis.call('ZADD', slots, held, worker)
end
return { 'ok', tonumber(held or -1), int(now), pace }
