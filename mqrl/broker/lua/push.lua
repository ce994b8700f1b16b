-- Appends a segment to the log, once: a sequence number that was seen before is a retry.
-- Replies with the update that will consume it, or with {the reason for a refusal, how long to wait}.
local sender, seq, steps, last, update = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5]
local size, turn, heard_ms = tonumber(ARGV[6]), ARGV[7], tonumber(ARGV[8])
local body_field, body, host = ARGV[9], ARGV[10], ARGV[11] -- `data` and the segment, or `ref` and its name
local consumer = consuming_update(0)
if tonumber(seq) <= sender_position(sender) then return consumer end
if may_be_forgotten(sender, heard_ms, now_ms()) then return { 'forgotten' } end
local rules = pick(state, 'gate', 'max_bytes', 'slots', 'shares', 'updates')
if rules.gate == 'finished' then return { 'finished' } end
if rules.gate ~= 'open' then return wait('no_learner', tonumber(steps)) end
if is_blocked(sender, host) then
  release_credit(sender)
  return wait('blocked', tonumber(steps))
end
if size > tonumber(rules.max_bytes) then return { 'too_large' } end
if log_bytes() + size > tonumber(rules.max_bytes) then return wait('full', tonumber(steps)) end

-- The first write: a full Redis refuses it, and then nothing has changed.
redis.call('XADD', stream, '*', 'sender', sender, 'seq', seq, 'steps', steps, 'end', last, 'update', update,
  'size', int(size), 'n', int(count(tally, 'entries')), 'at', int(count(tally, 'bytes')),
  'seal', seal(sender, seq, steps, last, update), body_field, body)
redis.call('HINCRBY', tally, 'entries', 1)
redis.call('HINCRBY', tally, 'bytes', int(size))
advance_sender(sender, tonumber(seq), tonumber(last))
release_credit(sender)

-- Closes the turn that claim.lua admitted it to. A share can be taken twice, so one that comes an update
-- late must not replace the note of the present one.
local by_turn, by_share = tonumber(rules.slots) > 0, tonumber(rules.shares) > 0
if by_turn or (by_share and tonumber(update) >= tonumber(rules.updates)) then
  redis.call('HSET', inbound('turns'), turn, update)
end
return consumer
