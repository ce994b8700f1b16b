-- What all scripts share; it is put before each. The first key that a script declares is the stream, from
-- which the others' names follow. The second, `absent`, is never written. A cluster turns a script away if a
-- declared key is missing while its slot migrates, so none starts on half of the keys, or fails half-way.
local head, run_id = string.match(KEYS[1], '^(.*):in:(%w+):stream$')
local function inbound(name) return head .. ':in:' .. run_id .. ':' .. name end
local function control(name) return head .. ':ctl:' .. run_id .. ':' .. name end
local stream, tally, state = KEYS[1], inbound('tally'), control('state')

-- No script touches keys that a later release has laid out.
local spoken = redis.call('HGET', state, 'protocol')
if (tonumber(spoken or '') or 0) > PROTOCOL then return { err = 'NEWER ' .. spoken } end

-- Lua would write a large number as 1e+15.
local function int(number) return string.format('%.0f', number) end

local function now_ms()
  local time = redis.call('TIME')
  return tonumber(time[1]) * 1000 + math.floor(tonumber(time[2]) / 1000)
end

local function as_table(flat)
  local fields = {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

-- The named fields of a hash, as a table.
local function pick(key, ...)
  local fields, values = {}, redis.call('HMGET', key, ...)
  for i, name in ipairs({ ... }) do fields[name] = values[i] or nil end
  return fields
end

local function count(key, field) return tonumber(redis.call('HGET', key, field) or 0) end

-- The ACLs grant no DEL.
local function empty(key)
  for field in pairs(as_table(redis.call('HGETALL', key))) do redis.call('HDEL', key, field) end
end

-- A full Redis lets a script finish once it has made a write that needs no memory.
local function run_even_when_full() redis.call('HDEL', tally, '') end

local function release_credit(worker)
  local steps = redis.call('HGET', inbound('credits'), worker)
  if steps then
    redis.call('HDEL', inbound('credits'), worker)
    redis.call('ZREM', inbound('expiries'), worker)
    redis.call('HINCRBY', tally, 'promised', int(-tonumber(steps)))
  end
end

local function remove_worker(worker)
  release_credit(worker)
  redis.call('HDEL', inbound('workers'), worker)
  redis.call('ZREM', inbound('alive'), worker)
  redis.call('ZREM', inbound('slots'), worker)
  redis.call('ZREM', inbound('collectors'), worker)
end

-- Removes the workers whose heartbeat has stopped, and takes back the credits that have expired.
local function reap(now)
  for _, worker in ipairs(redis.call('ZRANGEBYSCORE', inbound('alive'), '-inf', int(now))) do
    remove_worker(worker)
  end
  for _, worker in ipairs(redis.call('ZRANGEBYSCORE', inbound('expiries'), '-inf', int(now))) do
    release_credit(worker)
  end
end

-- How often a collector beats. It slows as the fleet grows, so that all together beat 200 times a second.
local function pace_ms() return math.min(math.max(500, 5 * redis.call('ZCARD', inbound('alive'))), 20000) end

local function alive_until(now, ttl_ms, pace) return int(now + math.max(ttl_ms, 4 * pace)) end

-- A refusal, and the milliseconds before the next try. However many wait, together they ask three times
-- for each segment that the learner takes, or 200 times a second. The first few ask as often as they like.
local function wait(reason, steps)
  local waiting = redis.call('ZCARD', inbound('alive')) - redis.call('ZCARD', inbound('expiries')) - 16
  if waiting <= 0 then return { reason, 0 } end
  local asks_per_s = math.max(200, 3 * count(state, 'steps_per_s') / math.max(steps, 1))
  return { reason, math.floor(math.min(1000 * waiting / asks_per_s, 20000)) }
end

local function is_blocked(worker, host)
  local blocks = redis.call('HMGET', state, 'blocked:' .. worker, 'blocked:' .. host)
  return blocks[1] or blocks[2]
end

-- A sender's last accepted sequence number, and its steps up to that.
local function sender_position(sender)
  local seq, steps = string.match(redis.call('HGET', inbound('senders'), sender) or '0:0', '(%d+):(%d+)')
  return tonumber(seq), tonumber(steps)
end

-- Moves a sender forward, never back. Steps that Redis accepted and then forgot come back this way:
-- they are produced again but not in the log, so the learner counts them as lost.
local function advance_sender(sender, seq, steps)
  local known_seq, known_steps = sender_position(sender)
  if seq > known_seq then
    redis.call('HSET', inbound('senders'), sender, int(seq) .. ':' .. int(steps))
    redis.call('HINCRBY', tally, 'produced', int(steps - known_steps))
  end
end

-- The learner forgets a sender that has been away for an hour. One that is back after half of that may
-- have been forgotten, and would then count its steps twice.
local function may_be_forgotten(sender, heard_ms, now)
  return heard_ms > 0 and now - heard_ms > 1800000 and sender_position(sender) == 0
end

local function log_bytes() return count(tally, 'bytes') - count(tally, 'trimmed') end

-- The update that will consume a segment, if all that was produced and `more` steps come before it.
local function consuming_update(more)
  local learner = redis.call('HMGET', state, 'updates', 'settled', 'surplus', 'batch')
  if not learner[4] then return 0 end
  local ahead = count(tally, 'produced') - tonumber(learner[2]) + tonumber(learner[3]) + more
  return tonumber(learner[1]) + math.floor(math.max(ahead, 0) / tonumber(learner[4]))
end

-- The field by which a reader knows that an entry came through the push script of this run.
local function seal(sender, seq, steps, last, update)
  return table.concat({ run_id, sender, seq, steps, last, update }, ':')
end

-- The entries and bytes that were pushed before the first valid entry after `cursor`, and its id.
local function pushed_before(cursor)
  local entries, bytes = count(tally, 'entries'), count(tally, 'bytes')
  for _ = 1, 32 do
    local entry = redis.call('XRANGE', stream, '(' .. cursor, '+', 'COUNT', 1)[1]
    if not entry then break end
    local fields = as_table(entry[2])
    local n, at = tonumber(fields.n or ''), tonumber(fields.at or '')
    if n and at and n >= 0 and n < entries and at >= 0 and at < bytes then return n, at, entry[1] end
    cursor = entry[1]
  end
  return entries, bytes
end

local function has_entries_after(cursor)
  return #redis.call('XRANGE', stream, '(' .. cursor, '+', 'COUNT', 1) > 0
end

local function has_learner()
  return redis.call('HGET', state, 'holder') and count(state, 'until') > now_ms()
end

local function holds_lease(token)
  local lease = redis.call('HMGET', state, 'holder', 'until')
  return lease[1] == token and tonumber(lease[2]) > now_ms()
end
local DEPOSED = { err = 'DEPOSED another learner holds the lease' }
