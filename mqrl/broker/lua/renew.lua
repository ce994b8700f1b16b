-- Extends the lease. One that ran out needs its holder's word that the store has no newer epoch.
local token, ttl_ms, revive = ARGV[1], tonumber(ARGV[2]), ARGV[3] == '1'
if not (holds_lease(token) or (revive and redis.call('HGET', state, 'holder') == token)) then return DEPOSED end
run_even_when_full()
redis.call('HSET', state, 'until', int(now_ms() + ttl_ms))
