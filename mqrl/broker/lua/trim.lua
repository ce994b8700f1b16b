-- Removes the entries up to a cursor that a stored checkpoint covers. Replies with the published version.
if not holds_lease(ARGV[1]) then return DEPOSED end
run_even_when_full()
local cursor = ARGV[2]
redis.call('XTRIM', stream, 'MINID', cursor)
redis.call('XDEL', stream, cursor)
local _, bytes = pushed_before(cursor)
redis.call('HSET', tally, 'trimmed', int(math.max(bytes, count(tally, 'trimmed'))))
redis.call('HDEL', tally, 'full')
redis.call('HDEL', state, 'whole_log')
return redis.call('HGET', control('version'), 'number') or '-1'
