-- A counter's key, whatever it holds.

local HEAD_NUMBERS, WINDOW_NUMBERS = 3, 4

-- Text read as MessagePack is small numbers, and no real change is that early.
local EARLIEST_CHANGE = 256
local LARGEST_EXACT = 2 ^ 53

local generation, now, banned_until

-- Each window is a size, the start of the current bucket, and the two counts.
local windows

-- Whether the key needs to live longer than it was last told to.
local extended

local function load(_, stored)
  local numbers = stored and { cmsgpack.unpack(stored) } or { 0, clock, 0 }
  local sum = 0
  for i = 1, #numbers do
    sum = sum + numbers[i] -- fails on whatever is not a number
  end
  local changed = numbers[2]
  if #numbers % WINDOW_NUMBERS ~= HEAD_NUMBERS or not (sum < LARGEST_EXACT) or changed < EARLIEST_CHANGE then
    error(CORRUPT, 0)
  end

  generation, now, banned_until = numbers[1], math.max(changed, clock), numbers[3]
  windows, extended = {}, false
  for at = HEAD_NUMBERS + 1, #numbers, WINDOW_NUMBERS do
    local size, age, previous, current = unpack(numbers, at, at + WINDOW_NUMBERS - 1)
    windows[#windows + 1] = { size = size, start = changed - changed % size - age * size, previous = previous, current = current }
  end
end

local function window(size)
  local start = now - now % size
  for i = 1, #windows do
    local w = windows[i]
    if w.size == size then
      if w.start < start then
        w.previous = w.start == start - size and w.current or 0
        w.start, w.current, extended = start, 0, true
      end
      return w
    end
  end
  windows[#windows + 1], extended = { size = size, start = start, previous = 0, current = 0 }, true
  return windows[#windows]
end

local function fits(w, limit, cost)
  return weighs_at_most(w.previous, limit - cost - w.current, w.size, now)
end

local function charge(w, amount)
  w.current = math.min(w.current + amount, MAX_USAGE)
  return w.start
end

local function refund(w, owed)
  w.current = math.max(0, w.current - (owed[w.start] or 0))
  w.previous = math.max(0, w.previous - (owed[w.start - w.size] or 0))
end

local function report(w)
  return w.current, w.previous, 0
end

local function save(key)
  local banned = banned_until > now
  local expires, packed = banned and banned_until or now, cmsgpack.pack(generation, now, banned and banned_until or 0)
  for _, w in ipairs(windows) do
    if w.current > 0 and w.start + 2 * w.size > now or w.previous > 0 and w.start + w.size > now then
      packed = packed .. cmsgpack.pack(w.size, (now - now % w.size - w.start) / w.size, w.previous, w.current)
      expires = math.max(expires, w.start + 2 * w.size)
    end
  end
  if expires == now then
    command('DEL', key)
  elseif extended or banned then
    command('SET', key, packed, 'PX', expires - clock)
  else
    command('SET', key, packed, 'KEEPTTL')
  end
end
