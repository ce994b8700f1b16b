-- A collector asks whether to collect, and with which version. The run's rules choose one of three ways to
-- admit it: by credit, by a fixed turn, or by a share that it claims.
-- A grant is {go or go_stale, how many milliseconds the version stays usable or -1, the version key, the
-- collector's rank, the number of ranks, the learner's pace}.
-- A refusal is {its reason, the least milliseconds to wait}.
local worker, slot, steps, ttl_ms = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local held, uses, revision, protocol = ARGV[5], tonumber(ARGV[6]), tonumber(ARGV[7]), ARGV[8]
local host, needed = ARGV[9], tonumber(ARGV[10] or 0)
run_even_when_full()
local now = now_ms()
local rules = pick(state, 'protocol', 'revision', 'gate', 'paused', 'slots', 'shares', 'updates', 'run_ahead',
  'max_reuse', 'max_age_ms', 'on_stale', 'furthest_ahead')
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

local function grant(verdict, fresh_ms, rank, ranks)
  redis.call('HSET', inbound('credits'), worker, int(steps))
  redis.call('ZADD', inbound('expiries'), int(now + ttl_ms), worker)
  redis.call('HINCRBY', tally, 'promised', int(steps))
  return { verdict, int(fresh_ms), flat_version, rank, ranks, count(state, 'pace') }
end

-- Any collector may go whose segment the learner will reach within the allowed lag.
local function admit_by_credit()
  -- Those that wait count too, since the fleet's size tells all how short their segments must be.
  local collectors = inbound('collectors')
  if redis.call('ZSCORE', inbound('alive'), worker) then redis.call('ZADD', collectors, slot, worker) end
  local fleet = math.max(redis.call('ZCARD', collectors), 1)
  local wanted = math.floor(math.min(needed, fleet) * steps / count(state, 'batch'))
  wanted = math.min(wanted, tonumber(rules.furthest_ahead or 0))
  local lag = consuming_update(count(tally, 'promised')) - tonumber(version.update)
  if lag > math.max(tonumber(rules.run_ahead), wanted) then return wait('no_credit', steps) end

  local verdict, fresh_ms = 'go', -1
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

  return grant(verdict, fresh_ms, redis.call('ZRANK', collectors, worker) or 0, fleet)
end

-- In the other two ways, an update takes one segment for each of a fixed number of turns, and push.lua notes
-- the update that a turn was last played for. It is open until then, while the version is the learner's own.
local function is_open(played_for)
  return played_for ~= version.update and tonumber(version.update) >= tonumber(rules.updates)
end

-- A turn belongs to the collector in the slot of that number.
local function admit_by_turn(slots)
  if slot >= slots then
    -- Its environments were made for its slot, so it takes a vacant one by starting afresh.
    return { redis.call('ZCOUNT', inbound('slots'), 0, '(' .. slots) < slots and 'vacancy' or 'spare' }
  end
  if not is_open(redis.call('HGET', inbound('turns'), int(slot))) then return { 'turn' } end
  return grant('go', -1, slot, slots)
end

-- A share is a turn that any collector may take. It gets the first open one that nobody has taken; failing
-- that, one whose taker has gone, or has had it for longer than this collector would need.
local function admit_by_share(shares)
  local turns, overdue = as_table(redis.call('HGETALL', inbound('turns'))), nil
  local function take(share)
    redis.call('HSET', inbound('turns'), 'taken:' .. int(share), version.update .. ':' .. int(now) .. ':' .. worker)
    return grant('go', -1, share, shares)
  end
  for share = 0, shares - 1 do
    if is_open(turns[int(share)]) then
      local update, since, taker = string.match(turns['taken:' .. int(share)] or '', '^(%d+):(%d+):(.*)$')
      if update ~= version.update then return take(share) end
      if not overdue and (now - tonumber(since) > ttl_ms or not redis.call('HGET', inbound('credits'), taker)) then
        overdue = share
      end
    end
  end
  return overdue and take(overdue) or wait('no_share', steps)
end

if tonumber(rules.shares) > 0 then return admit_by_share(tonumber(rules.shares)) end
if tonumber(rules.slots) > 0 then return admit_by_turn(tonumber(rules.slots)) end
return admit_by_credit()
