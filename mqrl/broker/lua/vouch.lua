-- A supervisor keeps its running children alive, since a long call in C silences their own heartbeats.
run_even_when_full()
local until_ms = int(now_ms() + tonumber(ARGV[1]))
for i = 2, #ARGV do redis.call('ZADD', inbound('alive'), 'XX', until_ms, ARGV[i]) end
