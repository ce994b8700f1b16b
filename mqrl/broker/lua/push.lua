-- Appends a segment to the log, once: a sequence number that was seen before is a retry.
-- Replies with the update that will consume it, or with {the reason for a refusal, how long to wait}.
local sender, seq, steps, last, update = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5]
local size, slot, heard_ms = tonumber(ARGV[6]), ARGV[7], tonumber(ARGV[8])
local consumer = consuming_update(0)
if tonumber(seq) <= sender_position(sender) then return consumer end
if may_be_forgotten(sender, heard_ms, now_ms()) then return { 'forgotten' } end
local rules = redis.call('HMGET', state, 'gate', 'max_bytes', 'slots', 'shares', 'updates')
if rules[1] == 'finished' then return { 'finished' } end
if rules[1] ~= 'open' then return wait('no_learner', tonumber(steps)) end
if is_blocked(sender, ARGV[11]) then
  release_credit(sender)
  return wait('blocked', tonumber(steps))
end
if size > tonumber(rules[2]) then return { 'too_large' } end
if log_bytes() + size > tonumber(rules[2]) then return wait('full', tonumber(steps)) end

-- The first write: a full Redis refuses it, and then nothing has changed.
redis.call('XADD', stream, '*', 'sender', sender, 'seq', seq, 'steps', steps, 'end', last, 'update', update,
  'size', int(size), 'n', int(count(tally, 'entries')), 'at', int(count(tally, 'bytes')),
  'seal', seal(sender, seq, steps, last, update), ARGV[9], ARGV[10])
redis.call('HINCRBY', tally, 'entries', 1)
redis.call('HINCRBY', tally, 'bytes', int(size))
advance_sender(sender, tonumber(seq), tonumber(last))
release_credit(sender)
-- A share that comes a generation late must not undo the mark of the present one.
local in_time = tonumber(rules[4]) > 0 and tonumber(update) >= tonumber(rules[5])
if tonumber(rules[3]) > 0 or in_time then redis.call('HSET', inbound('turns'), slot, update) end
return consumer
