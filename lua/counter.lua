-- The two-bucket counter. A key is a string of MessagePack integers:
--
--   generation, time of the last change, end of the ban (or 0),
--   and for each window size: size, bucket number, previous count, current count
--
-- A bucket's number is its start divided by its size.

local call, encode, decode = redis.call, struct.pack, struct.unpack
local MAX_USAGE = 2e12
local CORRUPT = "the key's stored state is corrupt"

local generation, now, banned_until

-- The key's numbers. A window is the index of its size among them.
local state

local function load(key, clock)
  local stored = call('GET', key)
  state = stored and { cmsgpack.unpack(stored) } or { 0, 0, 0 }
  generation, now, banned_until = state[1], state[2], state[3]
  -- A real change is later than 1970; text read as MessagePack is small numbers.
  if #state % 4 ~= 3 or stored and now < 256 then
    error(CORRUPT, 0)
  end
  if now < clock then
    now = clock
  end
end

local function window(size)
  local bucket = (now - now % size) / size
  local w = 4
  while state[w] and state[w] ~= size do
    w = w + 4
  end
  if not state[w] then
    state[w], state[w + 1], state[w + 2], state[w + 3] = size, bucket, 0, 0
  elseif state[w + 1] < bucket then
    state[w + 2] = state[w + 1] == bucket - 1 and state[w + 3] or 0
    state[w + 1], state[w + 3] = bucket, 0
  end
  return w
end

-- previous * (size - elapsed) <= room * size, exactly.
local function fits(w, limit, cost)
  local size, previous, room = state[w], state[w + 2], limit - cost - state[w + 3]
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

local function charge(w, amount)
  local current = state[w + 3] + amount
  state[w + 3] = current < MAX_USAGE and current or MAX_USAGE
  return state[w] * state[w + 1]
end

local function refund(w, stamp, amount)
  local age = state[w + 1] - stamp / state[w]
  if age == 0 or age == 1 then
    state[w + 3 - age] = math.max(0, state[w + 3 - age] - amount)
  end
end

local function report(w, stamp)
  return encode('<ddd', stamp, state[w + 3], state[w + 2])
end

local function save(key, base)
  local expires, kept = now + 1, 3
  if banned_until > now then
    expires = banned_until
  end
  state[1], state[2], state[3] = generation, now, banned_until > now and banned_until or 0
  for w = 4, #state, 4 do
    local size, bucket, previous, current = state[w], state[w + 1], state[w + 2], state[w + 3]
    local needed = size * (bucket + (current > 0 and 2 or previous > 0 and 1 or 0))
    if needed > now then
      state[kept + 1], state[kept + 2], state[kept + 3], state[kept + 4] = size, bucket, previous, current
      kept = kept + 4
      if needed > expires then
        expires = needed
      end
    end
  end
  call('SET', key, cmsgpack.pack(unpack(state, 1, kept)), 'PX', string.format('%d', expires - base))
end
