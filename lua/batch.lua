
-- Runs a batch of operations, reading and writing each key once. The file of
-- one algorithm comes before this one, and defines:
--
--   load(key, clock)   sets generation, now and banned_until for the key
--   window(size)       the key's usage of one window size, as of now
--   fits, charge, refund, report
--   save(key, base)    writes the key, to live until it is not needed, less base
--
-- ARGV[1] is packed as little-endian doubles, which are Lua's own numbers:
--
--   clock (0 for the server's), a fresh generation, extra lifetime for keys,
--   and for each key the number of operations, and for each operation:
--     kind, cost, amount, the receipt's generation, max_entries, windows,
--     and for each window: size, limit, the receipt's stamp
--
-- The reply is a string packed likewise:
--
--   clock, and for each operation: ok, generation, now, banned_until,
--     and for each window: the stamp charged, and the algorithm's reading
--
-- A key that fails is left out of that string. Its index and the error follow.

local TAKE, ATTEMPT, SETTLE = 0, 1, 2

local input = ARGV[1]
local clock, fresh_generation, grace, at = decode('<ddd', input)
if clock == 0 then
  local time = call('TIME')
  clock = time[1] * 1000 + (time[2] - time[2] % 1000) / 1000
end

local output, written = { encode('<d', clock) }, 1
local windows, limits, stamps = {}, {}, {}

local function run(key, operations)
  load(key, clock)
  local changed = false

  for _ = 1, operations do
    local kind, cost, amount, receipt, max_entries, count
    kind, cost, amount, receipt, max_entries, count, at = decode('<dddddd', input, at)
    local banned = banned_until > now
    local ok = kind <= ATTEMPT and not banned
    for i = 1, count do
      local size
      size, limits[i], stamps[i], at = decode('<ddd', input, at)
      windows[i] = window(size)
      ok = ok and fits(windows[i], limits[i], cost)
    end

    local charging = false
    if kind == TAKE then
      charging = ok and amount > 0
    elseif kind == ATTEMPT then
      charging = not banned and amount > 0
    elseif kind == SETTLE and amount > 0 then
      charging = true
    elseif generation ~= 0 and receipt == generation then
      if kind == SETTLE then
        for i = 1, count do
          refund(windows[i], stamps[i], -amount)
        end
        changed = true
      elseif not banned and amount > now then
        banned_until, ok, changed = amount, true, true
      end
    end
    if charging then
      changed = true
      if generation == 0 then
        generation = fresh_generation
      end
    end

    written = written + 1
    output[written] = encode('<dddd', ok and 1 or 0, generation, now, banned_until)
    for i = 1, count do
      local stamp = charging and charge(windows[i], amount, limits[i], max_entries) or 0
      output[written + i] = report(windows[i], stamp, limits[i], ok and 0 or cost)
    end
    written = written + count
  end

  if changed then
    save(key, clock - grace)
  end
end

local function skip(operations)
  for _ = 1, operations do
    at = at + 48 + 24 * decode('<d', input, at + 40)
  end
end

local reply, keys, try = { '' }, KEYS, pcall
for k = 1, #keys do
  local operations, start = decode('<d', input, at)
  local kept = written
  at = start
  local succeeded, failure = try(run, keys[k], operations)
  if not succeeded then
    at, written = start, kept
    skip(operations)
    reply[#reply + 1] = k
    reply[#reply + 1] = type(failure) == 'table' and failure.err or tostring(failure)
  end
end
reply[1] = table.concat(output, '', 1, written)
return reply
