-- Copies the effect of the store's orders: the pause, and who is blocked. Orders are only ever added, so
-- their count tells which copy is newer.
local orders, paused = tonumber(ARGV[1]), ARGV[2]
run_even_when_full()
if orders < count(state, 'orders') then return end
redis.call('HSET', state, 'orders', int(orders), 'paused', paused)
for field in pairs(as_table(redis.call('HGETALL', state))) do
  if string.sub(field, 1, 8) == 'blocked:' then redis.call('HDEL', state, field) end
end
for i = 3, #ARGV do redis.call('HSET', state, 'blocked:' .. ARGV[i], 1) end
