-- Lists a supervisor of collectors, unless the name is empty. Replies with whether it was listed already, and
-- if asked, with the living hosts and with the leading learner's entry in the registry.
local name, entry, ttl_ms, asks = ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4] == '1'
local hosts, now = inbound('hosts'), now_ms()
local function lives(text) return tonumber(string.match(text or '', '^%d+') or 0) > now end
run_even_when_full()

local was_listed = name == '' or lives(redis.call('HGET', hosts, name))
if name ~= '' then redis.call('HSET', hosts, name, int(now + ttl_ms) .. ':' .. entry) end
if was_listed and not asks then return { 1, {}, '' } end

-- Each newcomer clears the dead away too, so that they do not pile up where nobody asks.
local all, living = redis.call('HGETALL', hosts), {}
for i = 1, #all, 2 do
  if not lives(all[i + 1]) then
    redis.call('HDEL', hosts, all[i])
  elseif asks then
    living[#living + 1] = all[i]
    living[#living + 1] = all[i + 1]
  end
end
local holder = redis.call('HGET', state, 'holder')
return { was_listed and 1 or 0, living, holder and redis.call('HGET', inbound('workers'), holder) or '' }
