-- The counter's general path, for the keys and operations that usual_take declines.

local HEAD_NUMBERS, WINDOW_NUMBERS = 3, 4

-- Foreign text decodes as small MessagePack numbers, so an earlier time marks a corrupt key.
local EARLIEST_CHANGE = 256
local LARGEST_EXACT = 2 ^ 53

local generation, now, banned_until

-- Each window is a size, the start of the current bucket, and the two counts. The
-- tables are used again for each key.
local windows, window_count = {}, 0

-- The key's numbers, as they were read and then as they are to be written.
local numbers

-- Whether the key needs to live longer than it was last told to.
local extended

local function add_window(size, start, previous, current)
  window_count = window_count + 1
  local w = windows[window_count] or { size = 0, start = 0, previous = 0, current = 0 }
  windows[window_count] = w
  w.size, w.start, w.previous, w.current = size, start, previous, current
  return w
end

local function load(_, stored)
  numbers = stored and { cmsgpack.unpack(stored) } or { 0, clock, 0 }
  local sum = 0
  for i = 1, #numbers do
    sum = sum + numbers[i] -- fails on whatever is not a number
  end
  local changed = numbers[2]
  if #numbers % WINDOW_NUMBERS ~= HEAD_NUMBERS or not (sum < LARGEST_EXACT) or changed < EARLIEST_CHANGE then
    error(CORRUPT, 0)
  end

  generation, now, banned_until = numbers[1], changed > clock and changed or clock, numbers[3]
  window_count, extended = 0, false
  for at = HEAD_NUMBERS + 1, #numbers, WINDOW_NUMBERS do
    local size, age, previous, current = numbers[at], numbers[at + 1], numbers[at + 2], numbers[at + 3]
    add_window(size, changed - changed % size - age * size, previous, current)
  end
end

local function window(size)
  local start = now - now % size
  for i = 1, window_count do
    local w = windows[i]
    if w.size == size then
      if w.start < start then
        w.previous = w.start == start - size and w.current or 0
        w.start, w.current, extended = start, 0, true
      end
      return w
    end
  end
  extended = true
  return add_window(size, start, 0, 0)
end

local function sizes()
  local found = {}
  for i = 1, window_count do
    found[i] = windows[i].size
  end
  return found
end

local function fits(w, limit, cost)
  return weighs_at_most(w.previous, limit - cost - w.current, w.size, now)
end

local function charge(w, amount)
  w.current = w.current + amount < MAX_USAGE and w.current + amount or MAX_USAGE
  return w.start
end

local function refund(w, owed)
  w.current = math.max(0, w.current - (owed[w.start] or 0))
  w.previous = math.max(0, w.previous - (owed[w.start - w.size] or 0))
end

local function forgive(w, pending)
  local spared = {} -- by bucket
  for _, charge in ipairs(pending) do
    local start = charge.time - charge.time % w.size
    spared[start] = (spared[start] or 0) + charge.amount
  end
  w.current, w.previous = math.min(w.current, spared[w.start] or 0), math.min(w.previous, spared[w.start - w.size] or 0)
end

local function report(w)
  return w.current, w.previous, 0
end

local function save(key)
  local banned = banned_until > now
  local expires, n = banned and banned_until or now, HEAD_NUMBERS
  numbers[1], numbers[2], numbers[3] = generation, now, banned and banned_until or 0
  for i = 1, window_count do
    local w = windows[i]
    local size, fades = w.size, w.start + 2 * w.size
    if w.current > 0 and fades > now or w.previous > 0 and fades - size > now then
      numbers[n + 1], numbers[n + 2], numbers[n + 3], numbers[n + 4] = size, (now - now % size - w.start) / size, w.previous, w.current
      expires, n = fades > expires and fades or expires, n + WINDOW_NUMBERS
    end
  end
  local packed = cmsgpack.pack(unpack(numbers, 1, n))
  if expires == now then
    call('DEL', key)
  elseif extended or banned then
    call('SET', key, packed, 'PX', expires - clock)
  else
    call('SET', key, packed, 'KEEPTTL')
  end
end
