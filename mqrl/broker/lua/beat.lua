-- A worker's heartbeat, and its first one: registers it, and keeps or finds its slot.
local worker, about, ttl_ms = ARGV[1], ARGV[2], tonumber(ARGV[3])
local slot, lowest_slot = tonumber(ARGV[4]), tonumber(ARGV[5]) -- -1: none yet; none wanted
local seq, steps, heard_ms = tonumber(ARGV[6]), tonumber(ARGV[7]), tonumber(ARGV[8])
run_even_when_full()
local now, slots = now_ms(), inbound('slots')
if seq > 0 and may_be_forgotten(worker, heard_ms, now) then return { 'forgotten', -1, int(now) } end
redis.call('ZADD', inbound('alive'), int(now + ttl_ms), worker)
redis.call('HSET', inbound('workers'), worker, about)
advance_sender(worker, seq, steps)
reap(now)

if lowest_slot >= 0 and not redis.call('ZSCORE', slots, worker) then
  if slot < 0 then
    slot = lowest_slot
    while redis.call('ZCOUNT', slots, slot, slot) > 0 do slot = slot + 1 end
  elseif redis.call('ZCOUNT', slots, slot, slot) > 0 then
    return { 'replaced', -1, int(now) }
  end
  redis.call('ZADD', slots, slot, worker)
end
return { 'ok', tonumber(redis.call('ZSCORE', slots, worker) or -1), int(now) }
