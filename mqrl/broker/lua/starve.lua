-- An idle learner asks why nothing comes. Replies {produced, promised, full, stuck}, or with nothing if
-- there is something to read after all. In lockstep, the slots that it lacks get their turn again.
if not holds_lease(ARGV[1]) then return DEPOSED end
if has_entries_after(ARGV[2]) then return false end
run_even_when_full()
reap(now_ms())
for i = 3, #ARGV do redis.call('HDEL', inbound('turns'), ARGV[i]) end
local number = redis.call('HGET', control('version'), 'number')
local stuck = not number or redis.call('HGET', tally, 'stuck') == number
return { int(count(tally, 'produced')), count(tally, 'promised'), redis.call('HEXISTS', tally, 'full'), stuck and 1 or 0 }
