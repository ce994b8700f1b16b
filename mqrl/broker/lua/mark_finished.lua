-- Tells the other roles that the run is over, unless a learner is there to do that.
run_even_when_full()
if has_learner() then return end
redis.call('HSET', state, 'gate', 'finished', 'revision', ARGV[1])
