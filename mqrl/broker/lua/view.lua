-- Reads the run at one instant, and writes nothing. With `totals` it replies with what Redis has accepted:
-- {the steps produced, each sender's position, the last entry's id}. Otherwise it replies with the fields of
-- `View`, and lists the workers only when it is given `workers`.
if ARGV[1] == 'totals' then
  local last = redis.call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
  return { int(count(tally, 'produced')), redis.call('HGETALL', inbound('senders')), last and last[1] or '0-0' }
end
local now = now_ms()
local entries, bytes, oldest = pushed_before(redis.call('HGET', state, 'cursor') or '0-0')
local workers = {}
if ARGV[1] == 'workers' then
  local dead = redis.call('ZRANGEBYSCORE', inbound('alive'), '-inf', '(' .. int(now))
  workers = { redis.call('HGETALL', inbound('workers')), dead, redis.call('HGETALL', control('drops')) }
end
return { int(now), redis.call('HGETALL', state), redis.call('HGETALL', tally),
  redis.call('HGETALL', control('version')), workers, int(entries), int(bytes), oldest or '' }
