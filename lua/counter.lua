-- The two-bucket counter. A key is a string of MessagePack integers:
--
--   generation, time of the last change, end of the ban (or 0),
--   and for each window size: size, age, previous count, current count
--
-- The age is how many buckets the current one lies before the last change.
-- A reading is the current count, the previous count, and 0.

local function read(key)
  return call('GET', key)
end

-- Whether previous, weighed by the share of its bucket that the window still
-- covers, is at most room. That is previous * left <= room * size, exactly.
local function weighs_at_most(previous, room, size, now)
  local left = size - now % size
  local weighed, allowed = previous * left, room * size
  if weighed ~= allowed then
    return weighed < allowed -- rounding never swaps the order of two numbers
  end
  -- Products under 2^76 that round alike are within 2^24 of each other, so
  -- their low 26 bits, which can be multiplied exactly, tell them apart.
  local m = 2 ^ 26
  return ((room % m) * (size % m) - (previous % m) * (left % m)) % m < m / 2
end

-- Decides takes of one rate, or a lease, on a key that has just that window and no ban,
-- if all of them fit or none. Otherwise it returns nothing, and has written nothing.
local function usual_take(key, stored, op)
  local size, limit = op[1].size, op[1].limit
  local generation, now, previous, current, same_bucket = fresh_generation, clock, 0, 0, false
  if stored then
    local changed, banned_until, stored_size, age, more
    generation, changed, banned_until, stored_size, age, previous, current, more = cmsgpack.unpack(stored)
    if stored_size ~= size or banned_until ~= 0 or more ~= nil then
      return
    end
    now = changed > clock and changed or clock
    age = age + ((now - now % size) - (changed - changed % size)) / size
    same_bucket = age == 0
    if not same_bucket then
      previous, current = age == 1 and current or 0, 0
    end
  end

  local succeeded, amount, bucket = op.times, op.times * op.cost, now - now % size
  if op.kind == LEASE then
    -- The usual lease is granted in full, and carries over a part of the current bucket.
    if not weighs_at_most(previous, limit - current - LEASE_SHARE * op.amount, size, now)
      or op.carried > 0 and (op.carried > current or op[1].stamp ~= bucket or op.receipt ~= generation) then
      return
    end
    succeeded, amount, current = op.amount, op.amount, current - op.carried
  elseif not weighs_at_most(previous, limit - current - amount, size, now) then
    if not stored or weighs_at_most(previous, limit - current - op.cost, size, now) then
      return
    end
    return encode(RESULT_OF_ONE_RATE, 0, generation, now, 0, 0, current, previous, 0)
  end

  local result = encode(RESULT_OF_ONE_RATE, succeeded, generation, now, 0, bucket, current + amount, previous, 0)
  local packed = cmsgpack.pack(generation, now, 0, size, 0, previous, current + amount)
  wrote = true
  if same_bucket then
    call('SET', key, packed, 'KEEPTTL')
  else
    call('SET', key, packed, 'PX', bucket + 2 * size - clock)
  end
  return result
end

