-- Keeps the list of a run's supervisors, and admits those of only one store at a time, since copies of a
-- store share these keys. mqrl/run/home.py explains the notes by which a supervisor proves its store.
local action, now, home, members = ARGV[1], now_ms(), inbound('home'), inbound('members')
run_even_when_full()

-- A supervisor is ending. Replies with the number of living members that remain.
if action == 'check_out' then
  redis.call('ZREM', members, ARGV[2])
  return redis.call('ZCOUNT', members, int(now), '+inf')
end

-- A member has written the note that it was asked for at `stamp`. The next is due `every_ms` later, unless
-- somebody has come or asked since.
if action == 'confirm_note' then
  local stamp, every_ms = tonumber(ARGV[2]), tonumber(ARGV[3])
  if stamp < count(home, 'noted') then return end
  redis.call('HSET', home, 'noted', int(stamp))
  if count(home, 'asked') <= stamp then redis.call('HSET', home, 'due', int(stamp + every_ms)) end
  return
end

-- check_in: a supervisor says that it is alive, or a command asks whether it may steer. Replies {verdict, the
-- time, Redis's id for the run, the admission, the time of the last note, the milliseconds until the next
-- call, the members if it is to write a note}. The verdicts:
--   in     the caller's store is the admitted one
--   free   no store is admitted
--   prove  the caller must find the next note in its own store
--   wait   the last store's members were cut off, and may be back
local member, store, role, my_id, my_admission = ARGV[2], 'store:' .. ARGV[3], ARGV[4], ARGV[5], ARGV[6]
local fresh, ttl_ms, waited_ms = ARGV[7], tonumber(ARGV[8]), tonumber(ARGV[9])
local GRACE_MS, UNANSWERED_MS, YOUNG_MS, TURN_MS = 1500, 30000, 10000, 1000
local known = pick(home, 'id', 'admission')

local function reply(verdict, listed)
  return { verdict, int(now), known.id or '', known.admission or '', int(count(home, 'noted')), pace_ms(), listed or {} }
end

local function admit_only(id, admission)
  empty(home)
  for _, other in ipairs(redis.call('ZRANGEBYSCORE', members, '-inf', '+inf')) do redis.call('ZREM', members, other) end
  known.id, known.admission = id, admission
  redis.call('HSET', home, 'id', id, 'admission', admission)
end

local function ask_for_a_note()
  redis.call('HSET', home, 'due', int(math.min(count(home, 'due'), now)), 'asked', int(now))
end

-- Redis has lost its data. Members from before the loss take precedence over any that have just come.
local function born(id) return tonumber(string.match(id, '^%d+')) end
if my_id ~= '' and my_id ~= known.id then
  if not known.id or (born(my_id) < born(known.id) and born(known.id) > now - YOUNG_MS) then
    admit_only(my_id, my_admission)
  end
end

if my_admission ~= known.admission and redis.call('HEXISTS', home, store) == 0 then
  local led = known.id and has_learner()
  local has_members = redis.call('ZCOUNT', members, int(now), '+inf') > 0
  -- Members that may only read the store cannot write a note, and must not lock a learner out.
  if led or (has_members and not (role == 'learner' and waited_ms > UNANSWERED_MS)) then
    ask_for_a_note()
    return reply('prove')
  end
  local cut_off = role ~= 'visitor' and redis.call('ZCARD', members) > 0
  if cut_off and (role ~= 'learner' or waited_ms < GRACE_MS) then return reply('wait') end
  if role ~= 'learner' then return reply('free') end
  admit_only(known.id or (int(now) .. '-' .. fresh), fresh)
end
if role == 'visitor' then return reply('in') end

redis.call('HSET', home, store, 1)
if redis.call('ZADD', members, alive_until(now, ttl_ms, pace_ms()), member) == 1 then ask_for_a_note() end
for _, other in ipairs(redis.call('ZRANGEBYSCORE', members, '-inf', int(now))) do redis.call('ZREM', members, other) end

-- A learner's supervisor writes the note. Others stand in, one at a time, when it is overdue.
local due = count(home, 'due')
if role ~= 'learner' then
  if role == 'reader' or now < due + TURN_MS or now < count(home, 'taken') + TURN_MS then return reply('in') end
  redis.call('HSET', home, 'taken', int(now))
elseif now < due then
  return reply('in')
end
return reply('in', redis.call('ZRANGEBYSCORE', members, int(now), '+inf', 'LIMIT', 0, 16))
