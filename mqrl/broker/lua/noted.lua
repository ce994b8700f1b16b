-- A member has written the note that it was asked for at ARGV[1]. The next is due ARGV[2] milliseconds later,
-- unless somebody has come or asked since.
local home, stamp = inbound('home'), tonumber(ARGV[1])
run_even_when_full()
if stamp < count(home, 'noted') then return end
redis.call('HSET', home, 'noted', int(stamp))
if count(home, 'asked') <= stamp then redis.call('HSET', home, 'due', int(stamp + tonumber(ARGV[2]))) end
