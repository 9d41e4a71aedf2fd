
-- Runs a batch of operations, reading and writing each key once. The file of
-- one algorithm comes before this one, and defines:
--
--   load(key, clock)   sets generation, now and banned_until for the key
--   window(size)       the key's usage of one window size, as of now
--   fits, charge, refund, and report, which gives three numbers
--   save(key, base)    writes the key with a TTL counted from base, or deletes it
--
-- ARGV[1] is packed as little-endian doubles, which are Lua's own numbers:
--
--   clock (0 for the server's), a fresh generation, extra lifetime for keys,
--   and for each key the number of operations, and for each operation:
--     kind, times, cost, amount, the receipt's generation, max_entries,
--     whether bans apply, windows, and for each window: size, limit, the receipt's stamp
--
-- Equal takes that follow one another come as one operation, with their number
-- in times. The reply is a string packed likewise:
--
--   clock, and for each operation: how many times it succeeded, generation, now,
--     banned_until, and for each window: the stamp charged, and the reading
--
-- A key that fails is left out of that string. Its index and the error follow.
--
-- Making a string or a table costs as much as a dozen other steps, so these
-- scripts make few.

local TAKE, ATTEMPT, SETTLE = 0, 1, 2

local input = ARGV[1]
local clock, fresh_generation, grace, at = decode('<ddd', input)
if clock == 0 then
  local time = call('TIME')
  clock = time[1] * 1000 + (time[2] - time[2] % 1000) / 1000
end

local output, written = { clock, 0, 0, 0, 0, 0, 0, 0, 0 }, 1
local windows, limits, stamps = { 0 }, { 0 }, { 0 }

local function run(key, operations)
  load(key, clock)
  local changed = false

  for _ = 1, operations do
    local kind, times, cost, amount, receipt, max_entries, bans, count
    kind, times, cost, amount, receipt, max_entries, bans, count, at = decode('<dddddddd', input, at)
    local banned = bans == 1 and banned_until > now
    local succeeded = kind <= ATTEMPT and not banned and times or 0
    for i = 1, count do
      local size
      size, limits[i], stamps[i], at = decode('<ddd', input, at)
      windows[i] = window(size)
      while succeeded > 0 and not fits(windows[i], limits[i], (succeeded - 1) * amount + cost) do
        succeeded = succeeded - 1
      end
    end

    local charged = 0
    if kind == TAKE then
      charged = succeeded * amount
    elseif kind == ATTEMPT then
      charged = banned and 0 or amount
    elseif kind == SETTLE and amount > 0 then
      charged = amount
    elseif generation ~= 0 and receipt == generation then
      if kind == SETTLE then
        for i = 1, count do
          refund(windows[i], stamps[i], -amount)
        end
        changed = true
      elseif not banned and amount > now then
        banned_until, succeeded, changed = amount, 1, true
      end
    end
    if charged > 0 then
      changed = true
      if generation == 0 then
        generation = fresh_generation
      end
    end

    local n = written + 4
    output[n - 3], output[n - 2], output[n - 1], output[n] = succeeded, generation, now, banned_until * bans
    for i = 1, count do
      n = n + 4
      output[n - 3] = charged > 0 and charge(windows[i], charged, limits[i], max_entries) or 0
      output[n - 2], output[n - 1], output[n] = report(windows[i], limits[i], succeeded < times and cost or 0)
    end
    written = n
  end

  if changed then
    save(key, clock - grace)
  end
end

local reply, keys = { '' }, KEYS
for k = 1, #keys do
  local operations, start = decode('<d', input, at)
  local kept = written
  at = start
  local ran, failure = pcall(run, keys[k], operations)
  if not ran then
    at, written = start, kept
    for _ = 1, operations do
      at = at + 64 + 24 * decode('<d', input, at + 56)
    end
    reply[#reply + 1] = k
    reply[#reply + 1] = type(failure) == 'table' and failure.err or tostring(failure)
  end
end

-- unpack cannot return 8,000 values.
for from = 1, written, 4000 do
  local to = math.min(from + 3999, written)
  reply[1] = reply[1] .. encode('<' .. string.rep('d', to - from + 1), unpack(output, from, to))
end
return reply
