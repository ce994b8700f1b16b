-- Takes the lease if it is free or has run out. Replies with the new epoch, or with nothing.
local token, ttl_ms, stored_epoch = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
run_even_when_full()
local now, holder = now_ms(), redis.call('HGET', state, 'holder')
if holder and holder ~= token and count(state, 'until') > now then return false end
-- The clock keeps epochs rising even if Redis forgets one that never reached the store.
local epoch = int(math.max(count(state, 'epoch') + 1, stored_epoch + 1, now))
redis.call('HSET', state, 'holder', token, 'until', int(now + ttl_ms), 'epoch', epoch)
return epoch
