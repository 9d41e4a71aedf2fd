-- The exact log. A key is one string: a head, a section for each window size,
-- then each section's slots. Integers are little-endian; widths are in bytes.
--
--   head     'L', generation 4, time of the last change 6, end of the ban 6,
--            time at which the key expires 6, sections 2
--   section  size 5, the newest entry's time 6 and amount 6, the oldest entry's
--            time 6, the sum of all entries 6, running surplus 6,
--            expired slots 4, live slots 4, all slots 4, width of a surplus 1
--   slot     an entry's time, and the running surplus before it
--
-- The newest entry has no slot. Slots keep only the low bytes of both numbers:
-- enough of the time to span two windows, and enough of the surplus to span the
-- log's. An entry's surplus is its amount less 1, so a log of ones needs none,
-- and the sum of any tail is one subtraction.
--
-- A decision reads the head and at most a logarithmic number of slots, and
-- writes in place. Only a section that has run out of slots moves the key.
--
-- A reading is the sum, the time of the entry whose expiry makes remaining rise,
-- and that of the entry whose expiry makes a refused cost fit.

local MAGIC = string.byte('L')
local HEAD, HEAD_BYTES = '<BI4I6I6I6H', 25
local SECTION, SECTION_BYTES = '<I5I6I6I6I6I6I4I4I4B', 48
local HEAD_AND_SECTION, FIRST_SLOT = '<BI4I6I6I6HI5I6I6I6I6I6I4I4I4B', HEAD_BYTES + SECTION_BYTES
local MOST_SUM_BYTES = 6

-- Offsets go to Redis as text, since it is slow to make text of a number itself.
local format = string.format

-- The first read has room for a short log, and for the oldest entries of most others.
local FRONT_BYTES, FRONT_END = 512, '511'
local SLOTS_PER_READ = 16

-- Copying this many bytes takes as long as packing one entry anew.
local BYTES_LIKE_AN_ENTRY = 128

local function read(key)
  return call('GETRANGE', key, '0', FRONT_END) or '' -- Kvrocks gives nil for a missing key
end

-- Returns the key's bytes from one offset up to another.
local function read_more(key, front, from, to)
  if to <= #front or #front < FRONT_BYTES then
    return front:sub(from + 1, to)
  end
  return call('GETRANGE', key, format('%d', from), format('%d', to - 1)) or ''
end

local function bytes_for(n)
  local bytes = 0
  while n >= 256 ^ bytes do
    bytes = bytes + 1
  end
  return bytes
end

-- Returns the shape of a section's slots. A span is where a number wraps around.
local shapes = {}
local function slot_shape(size, sum_bytes)
  local id = size * (MOST_SUM_BYTES + 1) + sum_bytes
  if not shapes[id] then
    local time_bytes = bytes_for(2 * size)
    shapes[id] = {
      format = '<I' .. string.char(string.byte('0') + time_bytes) .. 'I' .. string.char(string.byte('0') + sum_bytes),
      width = time_bytes + sum_bytes, sum_bytes = sum_bytes, time_span = 256 ^ time_bytes, sum_span = 256 ^ sum_bytes,
    }
  end
  return shapes[id]
end

-- A charge is dated at the end of its life. A log that could outgrow max_entries rounds times up, so
-- that neighbours merge. The layout allows no entry that is more than a window ahead.
-- A calendar window's charge is dated so that it expires with its period.
local function entry_time(now, rate, entries, op)
  local time, size, bounds = now + op.life, rate.size, rate.bounds
  if bounds then
    for i = 2, #bounds do
      if bounds[i - 1] <= now and now < bounds[i] then
        return bounds[i] - size
      end
    end
    error("the server's clock and this node's are more than a day apart", 0)
  elseif rate.limit > op.max_entries or entries >= op.max_entries then
    return math.min(time + -time % math.ceil(size / op.max_entries), now + size)
  end
  return time
end

-- A section must move when it is full, and should when it is mostly empty.
local function stays_in_place(expired, count, slots)
  return expired + count <= slots and slots <= 64 + 4 * count
end

-- A section that moves gets this many slots, so that the copying averages out to
-- a few bytes a decision.
local function slots_for(count)
  return count == 0 and 0 or count + 16 + math.floor(count / 8)
end

-- A quarter of a window to spare lets most writes leave the key's lifetime alone.
local function lasting_until(needed, size)
  return needed + math.floor(size / 4)
end

local function first_take(key, op)
  local size, limit, amount = op[1].size, op[1].limit, op.times * op.cost
  if amount > limit then
    return
  end
  local stamp = entry_time(clock, op[1], 0, op)
  wrote = true
  call('SET', key, encode(HEAD_AND_SECTION, MAGIC, fresh_generation, clock, 0, stamp + size, 1,
    size, stamp, amount, stamp, amount, 0, 0, 0, 0, 0), 'PX', stamp + size - clock)
  return encode(RESULT_OF_ONE_RATE, op.times, fresh_generation, clock, 0, stamp, amount, stamp, 0)
end

-- Decides takes of one rate, or a lease, on a key that has just that window and no ban,
-- if that needs no search or wider slots. Otherwise it returns nothing, and has written nothing.
local function usual_take(key, front, op)
  if #front < FIRST_SLOT then
    return front == '' and op.kind == TAKE and first_take(key, op)
  end
  local magic, generation, changed, banned_until, expires_at, sections,
    size, newest, amount, oldest, used, running, expired, count, slots, sum_bytes = decode(HEAD_AND_SECTION, front)
  local now, limit = changed > clock and changed or clock, op[1].limit
  if magic ~= MAGIC or sections ~= 1 or size ~= op[1].size or sum_bytes > MOST_SUM_BYTES
    or banned_until > now or used == 0 or newest <= now - size then
    return
  end
  local shape = slot_shape(size, sum_bytes)

  -- Drop the entries that have expired.
  if oldest <= now - size then
    local second_slot = FIRST_SLOT + (expired + 1) * shape.width
    local chunk, at = front, second_slot + 1
    if second_slot + shape.width > #front then
      chunk, at = read_more(key, front, second_slot, second_slot + SLOTS_PER_READ * shape.width), 1
    end
    repeat
      expired, count = expired + 1, count - 1
      if count == 0 then
        oldest, used = newest, amount
      elseif at + shape.width - 1 > #chunk then
        return
      else
        local time, before
        time, before, at = decode(shape.format, chunk, at)
        oldest = newest - (newest - time) % shape.time_span
        used = count + (running - before) % shape.sum_span + amount
      end
    until oldest > now - size
  end

  local succeeded, charged = op.times, op.times * op.cost
  if op.kind == LEASE then
    -- The usual lease is granted in full, and carries over a part of the newest entry.
    if used + LEASE_SHARE * op.amount > limit
      or op.carried > 0 and (op.carried >= amount or op[1].stamp ~= newest or op.receipt ~= generation) then
      return
    end
    succeeded, charged, amount, used = op.amount, op.amount, amount - op.carried, used - op.carried
  elseif used + charged > limit then
    -- The usual refusal waits for the oldest entry.
    return used == limit and op.cost == 1 and encode(RESULT_OF_ONE_RATE, 0, generation, now, 0, 0, used, oldest, oldest)
  end

  -- The newest entry takes the charge, or moves to a slot to make way for it.
  local stamp, slot = entry_time(now, op[1], count + 1, op), ''
  if stamp > newest then
    if used - count - 1 >= shape.sum_span then
      return
    end
    slot = encode(shape.format, newest % shape.time_span, running)
    running, count = (running + amount - 1) % shape.sum_span, count + 1
    newest, amount = stamp, 0
  end
  amount, used, wrote = amount + charged, used + charged, true

  -- Write the slot and the head in place, or the whole key if its slots have run out.
  local first_slot = FIRST_SLOT + expired * shape.width
  local new_slot = first_slot + count * shape.width - #slot
  local moves = not stays_in_place(expired, count, slots)
  if moves then
    expires_at, expired, slots = newest + size, 0, slots_for(count)
  elseif expires_at < newest + size then
    expires_at = lasting_until(newest + size, size)
    call('PEXPIRE', key, expires_at - clock)
  end
  local head = encode(HEAD_AND_SECTION, MAGIC, generation, now, banned_until, expires_at, 1,
    size, newest, amount, oldest, used, running, expired, count, slots, sum_bytes)
  if moves then
    local kept = read_more(key, front, first_slot, new_slot)
    call('SET', key, head .. kept .. slot .. string.rep('\0', (slots - count) * shape.width), 'PX', expires_at - clock)
    repacked = repacked + #kept / BYTES_LIKE_AN_ENTRY
  else
    if slot ~= '' then
      call('SETRANGE', key, format('%d', new_slot), slot)
    end
    call('SETRANGE', key, '0', head)
  end
  return encode(RESULT_OF_ONE_RATE, succeeded, generation, now, 0, newest, used, oldest, 0)
end

