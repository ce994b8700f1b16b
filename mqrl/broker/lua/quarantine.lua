-- Keeps a note of a refused entry. A learner that replays the log refuses it again, with the same note.
if not holds_lease(ARGV[1]) then return DEPOSED end
run_even_when_full()
redis.call('LREM', control('dead'), 0, ARGV[2])
redis.call('LPUSH', control('dead'), ARGV[2])
redis.call('LTRIM', control('dead'), 0, 99)
