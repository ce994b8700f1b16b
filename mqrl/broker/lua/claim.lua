-- A collector asks whether to collect, and with which version. Replies {verdict, detail, version key}.
-- The detail of a wait is how long it should be at least.
local worker, slot, steps, ttl_ms = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local held, uses, revision, protocol = ARGV[5], tonumber(ARGV[6]), tonumber(ARGV[7]), ARGV[8]
local host = ARGV[9]
run_even_when_full()
local now = now_ms()
local rules = pick(state, 'protocol', 'revision', 'gate', 'paused', 'slots', 'shares', 'updates', 'run_ahead',
  'max_reuse', 'max_age_ms', 'on_stale')
local flat_version = redis.call('HGETALL', control('version'))
local version = as_table(flat_version)
release_credit(worker)
reap(now)

if rules.protocol and rules.protocol ~= protocol then return { 'protocol', rules.protocol } end
if tonumber(rules.revision or 0) > revision then return { 'revised' } end
if rules.gate == 'finished' and tonumber(rules.revision) == revision then return { 'finished' } end
if is_blocked(worker, host) then
  redis.call('ZREM', inbound('collectors'), worker)
  return wait('blocked', steps)
end
if rules.gate ~= 'open' or not (version.number or rules.paused == '1') then return wait('no_learner', steps) end
if tonumber(rules.revision) < revision then
  redis.call('HSET', tally, 'revision', int(revision))
  return wait('no_learner', steps)
end
if rules.paused == '1' then return wait('paused', steps) end
if redis.call('HEXISTS', tally, 'full') == 1 then return wait('full', steps) end

-- The first share that nobody has taken; failing that, one whose player has gone, or has had it for
-- longer than this collector would need.
local function open_share(shares)
  local turns, overdue = as_table(redis.call('HGETALL', inbound('turns'))), nil
  for share = 0, shares - 1 do
    if turns[int(share)] ~= version.update then
      local update, since, player = string.match(turns['taken:' .. int(share)] or '', '^(%d+):(%d+):(.*)$')
      if update ~= version.update then return share end
      if not overdue and (now - tonumber(since) > ttl_ms or not redis.call('HGET', inbound('credits'), player)) then
        overdue = share
      end
    end
  end
  return overdue
end

local verdict, fresh_ms = 'go', -1
local rank, fleet = slot, tonumber(rules.slots)
if tonumber(rules.shares) > 0 then
  fleet = tonumber(rules.shares)
  rank = tonumber(version.update) >= tonumber(rules.updates) and open_share(fleet)
  if not rank then return wait('no_share', steps) end
  redis.call('HSET', inbound('turns'), 'taken:' .. int(rank), version.update .. ':' .. int(now) .. ':' .. worker)
elseif fleet > 0 then
  if slot >= tonumber(rules.slots) then
    -- Its environments were made for its slot, so it takes a vacant one by starting afresh.
    local taken = redis.call('ZCOUNT', inbound('slots'), 0, '(' .. rules.slots)
    return { taken < tonumber(rules.slots) and 'vacancy' or 'spare' }
  end
  if redis.call('HGET', inbound('turns'), int(slot)) == version.update then return { 'turn' } end
  if tonumber(version.update) < tonumber(rules.updates) then return { 'turn' } end
else
  local update = consuming_update(count(tally, 'promised'))
  if update - tonumber(version.update) > tonumber(rules.run_ahead) then return wait('no_credit', steps) end

  local max_reuse, max_age_ms = tonumber(rules.max_reuse), tonumber(rules.max_age_ms)
  local left_ms = tonumber(version.at) + max_age_ms - now
  local used_up = max_reuse > 0 and held == version.number and uses >= max_reuse
  if used_up or (max_age_ms > 0 and left_ms <= 0) then
    if rules.on_stale == 'wait' then
      redis.call('HSET', tally, 'stuck', version.number)
      return wait('stale', steps)
    end
    redis.call('HINCRBY', tally, 'stale', 1)
    verdict = 'go_stale'
  elseif max_age_ms > 0 and rules.on_stale == 'wait' then
    fresh_ms = left_ms
  end
end
redis.call('HSET', inbound('credits'), worker, int(steps))
redis.call('ZADD', inbound('expiries'), int(now + ttl_ms), worker)
redis.call('HINCRBY', tally, 'promised', int(steps))
if fleet == 0 then
  local collectors = inbound('collectors')
  if redis.call('ZSCORE', inbound('alive'), worker) then redis.call('ZADD', collectors, slot, worker) end
  rank, fleet = redis.call('ZRANK', collectors, worker) or 0, math.max(redis.call('ZCARD', collectors), 1)
end
return { verdict, int(fresh_ms), flat_version, rank, fleet }
