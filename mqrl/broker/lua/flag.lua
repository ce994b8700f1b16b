-- A collector tells the learner what holds it up: `full`, or `stuck` on a version that it cannot use.
-- An evaluator tells it that `best` may have changed.
run_even_when_full()
redis.call('HSET', tally, ARGV[1], ARGV[2])
