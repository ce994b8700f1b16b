-- Extends the lease. One that ran out is still good as long as nobody else took it.
if not holds_lease(ARGV[1]) then return DEPOSED end
run_even_when_full()
redis.call('HSET', state, 'until', int(now_ms() + tonumber(ARGV[2])))
