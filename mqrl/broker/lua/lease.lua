-- Takes or extends the learner's lease.
--   acquire  takes it if it is free or has run out. Replies with the new epoch, or with nothing.
--   renew    extends it while it lasts.
--   revive   also extends one that ran out. Its holder has checked that the store has no newer epoch.
local token, action, ttl_ms = ARGV[1], ARGV[2], tonumber(ARGV[3])
local now, is_holder = now_ms(), redis.call('HGET', state, 'holder') == token
run_even_when_full()

if action == 'acquire' then
  if has_learner() and not is_holder then return false end
  -- The clock keeps epochs rising even if Redis forgets one that never reached the store.
  local epoch = int(math.max(count(state, 'epoch') + 1, tonumber(ARGV[4]) + 1, now))
  redis.call('HSET', state, 'holder', token, 'until', int(now + ttl_ms), 'epoch', epoch)
  return epoch
end
if not (holds_lease(token) or (action == 'revive' and is_holder)) then return DEPOSED end
redis.call('HSET', state, 'until', int(now + ttl_ms))
