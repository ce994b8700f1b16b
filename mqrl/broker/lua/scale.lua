-- Reads or changes the collector count. Only the autoscaler that holds this key's own lease may set it.
local action, key, now = ARGV[1], control('scale'), now_ms()
if action == 'read' then return { int(now), redis.call('HGETALL', key) } end
run_even_when_full()

if action == 'order' then
  if tonumber(ARGV[2]) >= count(key, 'order') then
    redis.call('HSET', key, 'order', ARGV[2], 'override', ARGV[3])
  end
  return 1
end

local token = ARGV[2]
if redis.call('HGET', key, 'holder') ~= token and count(key, 'until') > now then return 0 end
if action == 'count' then
  redis.call('HSET', key, 'holder', token, 'until', int(now + tonumber(ARGV[3])),
    'collectors', ARGV[4], 'reason', ARGV[5])
else
  redis.call('HDEL', key, 'holder', 'until')
  if ARGV[3] == '0' then redis.call('HDEL', key, 'collectors', 'reason') end
end
return 1
