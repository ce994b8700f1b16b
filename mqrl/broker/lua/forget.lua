-- Empties what another copy of the store left in these keys: all of it, or with `orders` only its orders.
-- It does nothing, and replies 0, if a learner leads or if the field that showed this has changed since.
local what, seen = ARGV[1], ARGV[2]
run_even_when_full()
if has_learner() then return 0 end

if what == 'orders' then
  if redis.call('HGET', state, 'orders') ~= seen then return 0 end
  redis.call('HDEL', state, 'orders')
  return 1
end
if redis.call('HGET', control('version'), 'epoch') ~= seen then return 0 end
local epoch = count(state, 'epoch')
for worker in pairs(as_table(redis.call('HGETALL', inbound('credits')))) do release_credit(worker) end
for _, name in ipairs({ 'tally', 'senders', 'turns' }) do empty(inbound(name)) end
for _, name in ipairs({ 'state', 'version', 'cache', 'drops', 'scale' }) do empty(control(name)) end
for _, name in ipairs({ 'cached', 'dead' }) do redis.call('LTRIM', control(name), 1, 0) end
redis.call('XTRIM', stream, 'MAXLEN', 0)
redis.call('HSET', state, 'epoch', int(epoch))
return 1
