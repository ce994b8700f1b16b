-- A supervisor is ending. Replies with the number of living members that remain.
local members = inbound('members')
run_even_when_full()
redis.call('ZREM', members, ARGV[1])
return redis.call('ZCOUNT', members, int(now_ms()), '+inf')
