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

local call, encode, decode = redis.call, struct.pack, struct.unpack
local MAX_USAGE = 2e12
local CORRUPT = "the key's stored state is corrupt"
local MARK = 76
local HEAD, HEAD_BYTES = '<BI4I6I6I6H', 25
local SECTION, SECTION_BYTES = '<I5I6I6I6I6I6I4I4I4B', 48

local FIRST_READ, FIRST_READ_END = 160, '159'
local SLOTS_A_READ = 16

local generation, now, banned_until
local name, front, expires_at

-- Section tables are reused from key to key. The list in each holds its packed
-- entries that are not stored yet; they follow the first `stored` entries.
local sections, section_count, stored_sections = {}, 0, 0

local function bytes_for(n)
  local bytes, span = 0, 1
  while n >= span do
    bytes, span = bytes + 1, span * 256
  end
  return bytes, span
end

local function lay_out(w, size, sum_bytes)
  if w.size ~= size or w.sum_bytes ~= sum_bytes then
    local time_bytes, time_span = bytes_for(2 * size)
    w.size, w.sum_bytes, w.width = size, sum_bytes, time_bytes + sum_bytes
    w.time_span, w.sum_span = time_span, 256 ^ sum_bytes
    -- With no surplus field, decode gives a position instead, which is 0 mod 1.
    w.format = '<I' .. string.char(48 + time_bytes) .. (sum_bytes > 0 and 'I' .. string.char(48 + sum_bytes) or '')
  end
end

local function add_section(size, newest, amount, oldest, used, running, expired, count, slots, sum_bytes)
  section_count = section_count + 1
  local w = sections[section_count] or {
    size = 0, sum_bytes = 0, width = 0, time_span = 0, sum_span = 0, format = '',
    newest = 0, amount = 0, oldest = 0, used = 0, running = 0,
    expired = 0, count = 0, stored = 0, slots = 0, offset = 0, chunk = '', chunk_offset = 0,
  }
  sections[section_count] = w
  lay_out(w, size, sum_bytes)
  w.newest, w.amount, w.oldest, w.used, w.running = newest, amount, oldest, used, running
  w.expired, w.count, w.stored, w.slots = expired, count, count, slots
  w.chunk, w.chunk_offset = front, 0
  return w
end

local function read(offset, length)
  if offset + length <= #front then
    return front:sub(offset + 1, offset + length)
  end
  return call('GETRANGE', name, offset, offset + length - 1)
end

local function load(key, clock)
  name, section_count = key, 0
  front = call('GETRANGE', key, '0', FIRST_READ_END)
  if front == '' then
    generation, now, banned_until, expires_at, stored_sections = 0, clock, 0, 0, 0
    return
  end
  local mark
  if #front >= HEAD_BYTES then
    mark, generation, now, banned_until, expires_at, stored_sections = decode(HEAD, front)
  end
  if mark ~= MARK then
    error(CORRUPT, 0)
  end
  if now < clock then
    now = clock
  end

  local offset = HEAD_BYTES + stored_sections * SECTION_BYTES
  local head = offset <= #front and front or read(0, offset)
  for s = 0, stored_sections - 1 do
    local w = add_section(decode(SECTION, head, HEAD_BYTES + s * SECTION_BYTES + 1))
    if w.sum_bytes > 6 or w.expired + w.count > w.slots then
      error(CORRUPT, 0)
    end
    w.offset, offset = offset, offset + w.slots * w.width
  end
  if #front < FIRST_READ and #front ~= offset then
    error(CORRUPT, 0)
  end
end

-- Returns the time of entry i, counted from 1, and the sum from it to the end.
local function entry(w, i)
  if i > w.count then
    return w.newest, w.amount
  end
  local time, before
  if i > w.stored then
    time, before = decode(w.format, w[i - w.stored])
  else
    local offset = w.offset + (w.expired + i - 1) * w.width
    if offset < w.chunk_offset or offset + w.width > w.chunk_offset + #w.chunk then
      w.chunk, w.chunk_offset = read(offset, SLOTS_A_READ * w.width), offset
    end
    time, before = decode(w.format, w.chunk, offset - w.chunk_offset + 1)
  end
  return w.newest - (w.newest - time) % w.time_span,
    w.count - i + 1 + (w.running - before) % w.sum_span + w.amount
end

-- Finds the first entry after the oldest that is later than time and from which
-- at most sum is left, or the place past the end. It gallops, since the answer
-- is nearly always close to the front.
local function search(w, time, sum)
  local low, high, step = 2, w.count + 2, 1
  local found_time, found_sum = 0, 0
  while low < high do
    local i = low + step - 1
    if step == 0 or i >= high then
      i, step = (low + high - (low + high) % 2) / 2, 0
    end
    local t, s = entry(w, i)
    if t > time and s <= sum then
      high, step, found_time, found_sum = i, 0, t, s
    else
      low, step = i + 1, step * 2
    end
  end
  return low, found_time, found_sum
end

local function clear(w)
  w.amount, w.used, w.expired, w.count, w.stored = 0, 0, 0, 0, 0
end

local function window(size)
  for s = 1, section_count do
    local w = sections[s]
    if w.size == size then
      -- Entries expire here, before any are added, so only stored ones go.
      if w.newest <= now - size then
        clear(w)
      elseif w.used > 0 and w.oldest <= now - size then
        local first
        first, w.oldest, w.used = search(w, now - size, MAX_USAGE)
        w.expired, w.count, w.stored = w.expired + first - 1, w.count - first + 1, w.stored - first + 1
      end
      return w
    end
  end
  return add_section(size, 0, 0, 0, 0, 0, 0, 0, 0, 0)
end

local function fits(w, limit, cost)
  return w.used + cost <= limit
end

local function put(w, time, amount)
  w.count = w.count + 1
  w[w.count - w.stored] = encode(w.format, time % w.time_span, w.running)
  w.running = (w.running + amount - 1) % w.sum_span
end

-- Removes the entries from first on, except the newest, and returns them.
local function take_tail(w, first)
  local times, amounts = {}, {}
  local time, sum = entry(w, first)
  local surplus = sum - w.amount - (w.count - first + 1)
  for i = first, w.count do
    local next_time, next_sum = entry(w, i + 1)
    times[i - first + 1], amounts[i - first + 1] = time, sum - next_sum
    time, sum = next_time, next_sum
  end
  w.count, w.stored = first - 1, math.min(w.stored, first - 1)
  w.running = (w.running - surplus) % w.sum_span
  return times, amounts
end

local function widen(w, surplus)
  local times, amounts = take_tail(w, 1)
  lay_out(w, w.size, bytes_for(surplus))
  w.expired, w.slots = 0, -1 -- the old slots are no use, so save must move the key
  for i = 1, #times do
    put(w, times[i], amounts[i])
  end
end

local function charge(w, amount, limit, max_entries)
  local used, stamp = w.used, now
  if limit > max_entries or used > 0 and w.count + 1 >= max_entries then
    local size = w.size
    stamp = now + -now % ((size + -size % max_entries) / max_entries)
  end
  if amount > MAX_USAGE - used then
    amount = MAX_USAGE - used
  end

  if used == 0 then
    w.oldest, w.newest = stamp, stamp
  elseif stamp <= w.newest then
    stamp = w.newest
  elseif amount > 0 then
    local surplus = used - w.count - 1
    if surplus >= w.sum_span then
      widen(w, surplus)
    end
    put(w, w.newest, w.amount)
    w.newest, w.amount = stamp, 0
  end
  w.amount, w.used = w.amount + amount, used + amount
  return stamp
end

-- An entry that a refund empties is removed, or refunded requests would pile up
-- without ever reaching the limit.
local function refund(w, stamp, amount)
  if w.used == 0 or stamp < w.oldest or stamp > w.newest then
    return
  end
  if stamp == w.newest then
    amount = math.min(amount, w.amount)
    w.amount = w.amount - amount
    if w.amount == 0 and w.count > 0 then
      local times, amounts = take_tail(w, w.count)
      w.newest, w.amount = times[1], amounts[1]
    end
  else
    local i = stamp == w.oldest and 1 or search(w, stamp - 1, MAX_USAGE)
    if entry(w, i) ~= stamp then
      return
    end
    local times, amounts = take_tail(w, i)
    amount = math.min(amount, amounts[1])
    amounts[1] = amounts[1] - amount
    for j = amounts[1] > 0 and 1 or 2, #times do
      put(w, times[j], amounts[j])
    end
    if i == 1 then
      w.oldest = entry(w, 1)
    end
  end
  w.used = w.used - amount
end

-- Returns the time of the entry whose expiry leaves at most target.
local function entry_leaving(w, target)
  if target == w.used - 1 then
    return w.oldest
  end
  return (entry(w, search(w, 0, target) - 1))
end

local function report(w, limit, cost)
  local used, rise, fit = w.used, 0, 0
  if used > 0 and limit > 0 then
    rise = used <= limit and w.oldest or entry_leaving(w, limit - 1)
    if cost > 0 and cost <= limit and used + cost > limit then
      fit = entry_leaving(w, limit - cost)
    end
  end
  return used, rise, fit
end

local function describe(w)
  return encode(SECTION, w.size, w.newest, w.amount, w.oldest, w.used, w.running,
    w.expired, w.count, w.slots, w.sum_bytes)
end

local function unstored(w)
  return w.count - w.stored == 1 and w[1] or table.concat(w, '', 1, w.count - w.stored)
end

-- Writes the key anew, without what has expired. A log gets an eighth more slots
-- than it needs, so the copying averages out to a few bytes a decision.
local function rewrite(base)
  local described, slots, kept = '', '', 0
  for s = 1, section_count do
    local w = sections[s]
    if w.used > 0 and w.newest + w.size > now then
      local spare = w.count == 0 and 0 or 16 + (w.count - w.count % 8) / 8
      if w.count > 0 then
        local stored = w.stored > 0 and read(w.offset + w.expired * w.width, w.stored * w.width) or ''
        slots = slots .. stored .. unstored(w) .. string.rep('\0', spare * w.width)
      end
      w.expired, w.slots = 0, w.count + spare
      described, kept = described .. describe(w), kept + 1
    end
  end
  call('SET', name, encode(HEAD, MARK, generation, now, banned_until, expires_at, kept) .. described .. slots,
    'PX', expires_at - base)
end

local function save(key, base)
  local needed, longest = banned_until > now and banned_until or now, 0
  local in_place = section_count == stored_sections
  for s = 1, section_count do
    local w = sections[s]
    if w.used > 0 and w.newest + w.size > needed then
      needed, longest = w.newest + w.size, w.size
    end
    -- A section must move when it is full, and should when it is mostly empty.
    if w.expired + w.count > w.slots or w.slots > 64 + 4 * w.count then
      in_place = false
    end
  end
  if needed == now then
    return call('DEL', key)
  elseif not in_place then
    expires_at = needed
    return rewrite(base)
  end

  -- A quarter of a window to spare lets most writes leave the expiry alone.
  if expires_at < needed then
    expires_at = needed + (longest - longest % 4) / 4
    call('PEXPIRE', key, expires_at - base)
  end
  local head = encode(HEAD, MARK, generation, now, banned_until, expires_at, section_count)
  for s = 1, section_count do
    local w = sections[s]
    if w.count > w.stored then
      call('SETRANGE', key, w.offset + (w.expired + w.stored) * w.width, unstored(w))
    end
    head = head .. describe(w)
  end
  call('SETRANGE', key, '0', head)
end
