-- Numbers travel packed as little-endian doubles, which are Lua's own numbers.
--
--   ARGV[1]    the time in Unix milliseconds (0 for the server's), a generation for
--              new keys, whether this is a probe, and the number and life of its commit record
--   ARGV[2]    a byte for each key: which argument lists its operations
--   ARGV[3...] lists of operations; keys that are asked the same share a list
--
--   operation  kind, times, cost, amount, the receipt's generation (-1 without one), max_entries,
--              whether bans apply, whether it counts slots, whether it claims one,
--              their limit, its life (for a ban with terms, its history's), what it carries over, number of rates,
--              and for each rate: window size, limit, the receipt's stamp,
--              and for a calendar window the starts of four periods around the node's time
--
-- A commit record comes last in KEYS, unless its life is 0. It is the script's number and its
-- reply in MessagePack, or 'closed' once the node has been told that the script did not run.
--
-- If any key has trackings, the keys of their in-flight records follow the others, and there is
-- a last argument. For each such key it has its number (1 byte) and the length of its trackings (2).
--
--   tracking   where its operation's result is (2), its position among equal operations (2),
--              whether it writes, does so only if admitted, is dated by the charge, and
--              reads if refused (1) or always (2) (1 byte each), and an in-flight record that has its life in place of its end
--
-- Equal operations come as one, with their number in times. The reply is the
-- time, and then an element for each key: its results and any in-flight records that are read, or a
-- list of one error. Keys past the end of the reply were left alone, and are to be sent again.
--
--   result     how many times it succeeded (for a lease, its size), generation, the key's time,
--              end of the ban, and for each rate: the stamp charged, and a reading of three numbers;
--              if it counts slots, how many are held
--
-- Forgiving and a survey are alone in their lists. A survey's result has a rate for each window
-- size that the key has, with the size in place of the stamp, and their number in place of the successes.

-- A call without keys has the server learn the script.
if #KEYS == 0 then
  return 0
end

local call, encode, decode = redis.call, struct.pack, struct.unpack

local TAKE, ATTEMPT, SETTLE, BAN, LEASE, SURVEY, FORGIVE, UNBAN = 0, 1, 2, 3, 5, 6, 8, 10
local OPERATION, RATE, BOUNDS = '<ddddddddddddd', '<ddd', '<dddd'
local CALENDAR_DAY, CALENDAR_MONTH = 90000001, 2682000001
local RESULT_OF_ONE_RATE = '<dddddddd'
local MAX_USAGE, LEASE_SHARE = 2e12, 4
local CORRUPT = "the key's stored state is corrupt"

-- Entries that this call has had to pack anew, which is its only work of unknown size.
local repacked = 0

-- A script that changes nothing needs no commit record.
local wrote = false

local clock, fresh_generation, probing, commit_number, commit_life = decode('<ddddd', ARGV[1])

-- Redis does not say which command it has denied. Only a probe takes the time to add the name.
if probing == 1 then
  call = function(name, ...)
    local reply = redis.pcall(name, ...)
    if type(reply) == 'table' and reply.err then
      error(name .. ' in a script: ' .. reply.err, 0)
    end
    return reply
  end
end

if clock == 0 then
  local time = call('TIME')
  clock = time[1] * 1000 + math.floor(time[2] / 1000)
end

-- Returns a list of operations, each of which is also the list of its rates.
local function parse(packed)
  local operations, at = {}, 1
  while at <= #packed do
    local kind, times, cost, amount, receipt, max_entries, bans, counts, claims, slots, life, carried, rates
    kind, times, cost, amount, receipt, max_entries, bans, counts, claims, slots, life, carried, rates, at =
      decode(OPERATION, packed, at)
    local op = {
      kind = kind, times = times, cost = cost, amount = amount,
      receipt = receipt, max_entries = max_entries, bans = bans == 1, life = life, carried = carried,
    }
    if kind == BAN and life > 0 then
      operations.ban_terms = true
    elseif counts == 1 then
      op.slots, op.claims, operations.count_slots = slots, claims == 1, true
    end
    for i = 1, rates do
      local size, limit, stamp
      size, limit, stamp, at = decode(RATE, packed, at)
      op[i] = { size = size, limit = limit, stamp = stamp }
      if size == CALENDAR_DAY or size == CALENDAR_MONTH then
        op[i].bounds = { decode(BOUNDS, packed, at) }
        at = table.remove(op[i].bounds)
      end
    end
    operations[#operations + 1] = op
  end
  return operations
end

