-- The log's general path, for the keys and operations that usual_take declines.

local generation, now, banned_until, expires_at
local stored_sections

-- The tables of sections are used again for each key.
local sections, section_count = {}, 0

local function add_section(size, newest, amount, oldest, used, running, expired, count, slots, sum_bytes)
  if sum_bytes > MOST_SUM_BYTES or expired + count > slots then
    error(CORRUPT, 0)
  end
  section_count = section_count + 1
  local w = sections[section_count] or {
    size = 0, newest = 0, amount = 0, oldest = 0, used = 0, running = 0, expired = 0, count = 0, slots = 0,
    shape = false, offset = 0, stored = 0, tail = '', chunk = '', chunk_offset = 0,
  }
  sections[section_count] = w
  w.size, w.newest, w.amount, w.oldest, w.used, w.running = size, newest, amount, oldest, used, running
  w.expired, w.count, w.slots, w.shape = expired, count, slots, slot_shape(size, sum_bytes)
  w.stored, w.tail, w.chunk, w.chunk_offset = count, '', front, 0
  return w
end

local function load(key, stored)
  name, front, section_count = key, stored, 0
  if front == '' then
    generation, now, banned_until, expires_at, stored_sections = 0, clock, 0, 0, 0
    return
  end
  local magic, changed
  if #front >= HEAD_BYTES then
    magic, generation, changed, banned_until, expires_at, stored_sections = decode(HEAD, front)
  end
  if magic ~= MAGIC then
    error(CORRUPT, 0)
  end
  now = changed > clock and changed or clock

  local offset = HEAD_BYTES + stored_sections * SECTION_BYTES
  local head = offset <= #front and front or read_more(key, front, 0, offset)
  for s = 0, stored_sections - 1 do
    local w = add_section(decode(SECTION, head, HEAD_BYTES + s * SECTION_BYTES + 1))
    w.offset, offset = offset, offset + w.slots * w.shape.width
  end
  if #front < FRONT_BYTES and #front ~= offset then
    error(CORRUPT, 0)
  end
end

local function empty(w)
  w.amount, w.used, w.expired, w.count, w.stored = 0, 0, 0, 0, 0
end

local function window(size)
  for s = 1, section_count do
    local w = sections[s]
    if w.size == size then
      -- Entries expire here, before any are added, so only stored ones go.
      if w.newest <= now - size then
        empty(w)
      elseif w.used > 0 and w.oldest <= now - size then
        local first
        first, w.oldest, w.used = search(w, 2, now - size, MAX_USAGE)
        w.expired, w.count, w.stored = w.expired + first - 1, w.count - first + 1, w.stored - first + 1
      end
      return w
    end
  end
  return add_section(size, 0, 0, 0, 0, 0, 0, 0, 0, 0)
end

local function sizes()
  local found = {}
  for s = 1, section_count do
    found[s] = sections[s].size
  end
  return found
end

local function fits(w, limit, cost)
  return w.used + cost <= limit
end

local function append(w, stamp, amount)
  if amount > MAX_USAGE - w.used then
    amount = MAX_USAGE - w.used
  end
  if w.used == 0 then
    w.oldest, w.newest = stamp, stamp
  elseif stamp <= w.newest then
    stamp = w.newest
  elseif amount > 0 then
    retire_newest(w)
    w.newest, w.amount = stamp, 0
  end
  w.amount, w.used = w.amount + amount, w.used + amount
  return stamp
end

local function charge(w, amount, rate, op)
  return append(w, entry_time(now, rate, w.used > 0 and w.count + 1 or 0, op), amount)
end

-- A pending charge is in the first entry that is no older than the charge. A calendar window's
-- only entry may be older, and still holds the charge.
local function forgive(w, pending)
  local spared, stamps = {}, {}
  for _, charge in ipairs(pending) do
    if charge.amount > 0 and charge.time > now - w.size and w.used > 0 then
      local i = math.min(w.count + 1, (search(w, 1, charge.time - 1, MAX_USAGE)))
      local stamp, from_here = entry(w, i)
      local held = i > w.count and from_here or from_here - select(2, entry(w, i + 1))
      stamps[#stamps + 1] = not spared[stamp] and stamp or nil
      spared[stamp] = math.min((spared[stamp] or 0) + charge.amount, held)
    end
  end
  table.sort(stamps)
  empty(w)
  for _, stamp in ipairs(stamps) do
    append(w, stamp, spared[stamp])
  end
end

-- An entry that a refund empties is removed, or refunded requests would pile up
-- without ever reaching the limit.
local function refund(w, owed)
  if w.used > 0 then
    refund_slots(w, owed)
    refund_newest(w, owed)
  end
end

-- Returns the time of the entry whose expiry leaves at most target.
local function entry_leaving(w, target)
  if target == w.used - 1 then
    return w.oldest
  end
  return (entry(w, search(w, 2, 0, target) - 1))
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

local function describe(kept, count)
  local head = encode(HEAD, MAGIC, generation, now, banned_until, expires_at, count)
  for s = 1, count do
    local w = kept[s]
    head = head .. encode(SECTION, w.size, w.newest, w.amount, w.oldest, w.used, w.running,
      w.expired, w.count, w.slots, w.shape.sum_bytes)
  end
  return head
end

-- Writes the key anew, without what has expired.
local function move(key)
  local kept, slots = {}, ''
  for s = 1, section_count do
    local w = sections[s]
    if w.used > 0 and w.newest + w.size > now then
      local spare = slots_for(w.count) - w.count
      slots = slots .. packed_slots(w, 1, w.count) .. string.rep('\0', spare * w.shape.width)
      w.expired, w.slots, kept[#kept + 1] = 0, w.count + spare, w
    end
  end
  call('SET', key, describe(kept, #kept) .. slots, 'PX', expires_at - clock)
  repacked = repacked + #slots / BYTES_LIKE_AN_ENTRY
end

local function save(key)
  local needed, longest = banned_until > now and banned_until or now, 0
  local in_place = section_count == stored_sections
  for s = 1, section_count do
    local w = sections[s]
    if w.used > 0 and w.newest + w.size > needed then
      needed, longest = w.newest + w.size, w.size
    end
    in_place = in_place and stays_in_place(w.expired, w.count, w.slots)
  end
  if needed == now then
    return call('DEL', key)
  elseif not in_place then
    expires_at = needed
    return move(key)
  end

  if expires_at < needed then
    expires_at = lasting_until(needed, longest)
    call('PEXPIRE', key, expires_at - clock)
  end
  for s = 1, section_count do
    local w = sections[s]
    if w.tail ~= '' then
      call('SETRANGE', key, format('%d', w.offset + (w.expired + w.stored) * w.shape.width), w.tail)
      repacked = repacked + #w.tail / BYTES_LIKE_AN_ENTRY
    end
  end
  call('SETRANGE', key, '0', describe(sections, section_count))
end
