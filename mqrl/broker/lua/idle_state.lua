-- An idle learner asks why nothing comes. Replies with the fields of `IdleState`, or with nothing if there is
-- something to read after all. The turns that it lacks a segment for are opened again.
if not holds_lease(ARGV[1]) then return DEPOSED end
if has_entries_after(ARGV[2]) then return false end
run_even_when_full()
reap(now_ms())
for i = 3, #ARGV do redis.call('HDEL', inbound('turns'), ARGV[i]) end
local version = redis.call('HMGET', control('version'), 'number', 'update')
local stuck = not version[1] or redis.call('HGET', tally, 'stuck') == version[1]
local open = redis.call('HGET', state, 'gate') == 'open'
return { int(count(tally, 'produced')), count(tally, 'promised'), redis.call('HEXISTS', tally, 'full'),
  stuck and 1 or 0, open and 1 or 0, version[2] or '-1', count(tally, 'revision') }
