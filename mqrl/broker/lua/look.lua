-- One consistent view of the run, for status. It writes nothing.
local now = now_ms()
local entries, bytes = pushed_before(redis.call('HGET', state, 'cursor') or '0-0')
local workers = {}
for _, worker in ipairs(redis.call('ZRANGEBYSCORE', inbound('alive'), int(now), '+inf')) do
  workers[#workers + 1] = worker
  workers[#workers + 1] = redis.call('HGET', inbound('workers'), worker) or '{}'
end
return { int(now), redis.call('HGETALL', state), redis.call('HGETALL', tally),
  redis.call('HGETALL', control('version')), workers, int(entries), int(bytes) }
