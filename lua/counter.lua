-- The two-bucket counter. A key is a string of MessagePack integers:
--
--   generation, time of the last change, end of the ban (or 0),
--   and for each window size: size, age, previous count, current count
--
-- The age is how many buckets the current one lies before the last change.

local call, encode, decode = redis.call, struct.pack, struct.unpack
local MAX_USAGE = 2e12
local CORRUPT = "the key's stored state is corrupt"

local generation, now, banned_until

-- The key's numbers, with each age turned into the bucket's start. A window is
-- the index of its size among them.
local state

-- Whether the key needs to live longer than it was last told to.
local extended

local function load(key, clock)
  local stored = call('GET', key)
  state = stored and { cmsgpack.unpack(stored) } or { 0, 0, 0 }
  generation, now, banned_until = state[1], state[2], state[3]
  -- Adding fails here, for this key alone, on whatever is not a number.
  local sum = 0
  for i = 1, #state do
    sum = sum + state[i]
  end
  -- A real change is later than 1970; text read as MessagePack is small numbers.
  if #state % 4 ~= 3 or not (sum < 2 ^ 53) or stored and now < 256 then
    error(CORRUPT, 0)
  end
  for w = 4, #state, 4 do
    state[w + 1] = now - now % state[w] - state[w + 1] * state[w]
  end
  extended = false
  if now < clock then
    now = clock
  end
end

local function window(size)
  local start = now - now % size
  local w = 4
  while state[w] and state[w] ~= size do
    w = w + 4
  end
  if not state[w] then
    state[w], state[w + 1], state[w + 2], state[w + 3] = size, start, 0, 0
    extended = true
  elseif state[w + 1] < start then
    state[w + 2] = state[w + 1] == start - size and state[w + 3] or 0
    state[w + 1], state[w + 3] = start, 0
    extended = true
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
  return state[w + 1]
end

local function refund(w, stamp, amount)
  local age = (state[w + 1] - stamp) / state[w]
  if age == 0 or age == 1 then
    state[w + 3 - age] = math.max(0, state[w + 3 - age] - amount)
  end
end

local function report(w)
  return state[w + 3], state[w + 2], 0
end

local function save(key, base)
  local expires, kept = now, 3
  if banned_until > now then
    expires, extended = banned_until, true
  end
  state[1], state[2], state[3] = generation, now, banned_until > now and banned_until or 0
  for w = 4, #state, 4 do
    local size, start, previous, current = state[w], state[w + 1], state[w + 2], state[w + 3]
    if current > 0 and start + 2 * size > now or previous > 0 and start + size > now then
      state[kept + 1], state[kept + 2] = size, (now - now % size - start) / size
      state[kept + 3], state[kept + 4], kept = previous, current, kept + 4
      if start + 2 * size > expires then
        expires = start + 2 * size
      end
    end
  end
  if expires == now then
    return call('DEL', key)
  end
  local packed = cmsgpack.pack(unpack(state, 1, kept))
  if extended then
    call('SET', key, packed, 'PX', expires - base)
  else
    call('SET', key, packed, 'KEEPTTL')
  end
end
