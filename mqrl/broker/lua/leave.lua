-- Removes a worker that has ended. Its slot and credit are freed, and so is the lease if it held that.
run_even_when_full()
remove_worker(ARGV[1])
if redis.call('HGET', state, 'holder') == ARGV[1] then redis.call('HDEL', state, 'holder') end
