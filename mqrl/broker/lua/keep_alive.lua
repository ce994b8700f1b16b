-- A supervisor keeps its running children alive, since a long call in C silences their own heartbeats.
-- Replies with the milliseconds between a collector's heartbeats.
run_even_when_full()
local pace = pace_ms()
local until_ms = alive_until(now_ms(), tonumber(ARGV[1]), pace)
for i = 2, #ARGV do redis.call('ZADD', inbound('alive'), 'XX', 'GT', until_ms, ARGV[i]) end
return pace
