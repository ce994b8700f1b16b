-- What Redis has accepted, at one instant: in all, by sender, and the last entry. It writes nothing.
local last = redis.call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
return { int(count(tally, 'produced')), redis.call('HGETALL', inbound('senders')), last and last[1] or '0-0' }
