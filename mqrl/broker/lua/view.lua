-- One consistent view of the run, for status, with its workers if they are asked for. It writes nothing.
local now = now_ms()
local entries, bytes, oldest = pushed_before(redis.call('HGET', state, 'cursor') or '0-0')
local roster = {}
if ARGV[1] == '1' then
  local dead = redis.call('ZRANGEBYSCORE', inbound('alive'), '-inf', '(' .. int(now))
  roster = { redis.call('HGETALL', inbound('workers')), dead, redis.call('HGETALL', control('drops')) }
end
return { int(now), redis.call('HGETALL', state), redis.call('HGETALL', tally),
  redis.call('HGETALL', control('version')), roster, int(entries), int(bytes), oldest or '' }
