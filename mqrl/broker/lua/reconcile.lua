-- Brings Redis's list of senders up to the learner's, after either has lost something. Replies with the
-- fields of `Accounts`.
if not holds_lease(ARGV[1]) then return DEPOSED end
run_even_when_full()
local cursor, produced, senders = ARGV[2], tonumber(ARGV[3]), inbound('senders')
for i = 4, #ARGV, 4 do advance_sender(ARGV[i], tonumber(ARGV[i + 1]), tonumber(ARGV[i + 2])) end
local known = redis.call('HGETALL', senders)
for i = 2, #known, 2 do produced = produced + tonumber(string.match(known[i], ':(%d+)')) end
redis.call('HSET', tally, 'produced', int(produced))

-- A failover in the middle of a slot's migration can part the credits from their sum.
local promised = 0
for _, steps in pairs(as_table(redis.call('HGETALL', inbound('credits')))) do
  promised = promised + (tonumber(steps) or 0)
end
redis.call('HSET', tally, 'promised', int(promised))

-- On a new server whose clock is behind, entries would get ids that the cursor has already passed.
local last = redis.call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
if cursor ~= '0-0' and not has_entries_after(cursor) and not (last and last[1] == cursor) then
  if redis.pcall('XADD', stream, cursor, 'placeholder', 1) == cursor then redis.call('XDEL', stream, cursor) end
end

-- Redis decides who is forgotten, so that a sender cannot come back between that and the ledger's forgetting.
local now, forgotten = now_ms(), {}
for i = 4, #ARGV, 4 do
  local sender = ARGV[i]
  local away = ARGV[i + 3] == '1' and tonumber(redis.call('ZSCORE', inbound('alive'), sender) or 0) < now
  if away and sender_position(sender) == tonumber(ARGV[i + 1]) then
    redis.call('HDEL', senders, sender)
    redis.call('HDEL', control('drops'), sender)
    forgotten[#forgotten + 1] = sender
  end
end
local alive = redis.call('ZRANGEBYSCORE', inbound('alive'), int(now), '+inf')
return { known, alive, has_entries_after(cursor) and last[1] or '', int(now), forgotten }
