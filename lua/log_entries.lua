-- The entries of one section, w, counted from 1 for the oldest. Besides the
-- fields of the layout, a section has:
--
--   offset         where its slots begin in the key
--   stored         how many of its live slots the key still holds as they are
--   tail           the live slots after those, which save is to write
--   chunk          the part of the key that was read last, from chunk_offset on

-- Lua's stack has room for the numbers of this many slots.
local SLOTS_PER_PACK = 1024

-- The key at hand, and its first bytes.
local name, front

-- Returns the chunk, and the place in it of a stored slot that at least `slots`
-- follow. If they are not there, it reads `ahead` slots.
local function locate(w, i, slots, ahead)
  local width = w.shape.width
  local offset = w.offset + (w.expired + i - 1) * width
  if offset < w.chunk_offset or offset + slots * width > w.chunk_offset + #w.chunk then
    w.chunk, w.chunk_offset = read_more(name, front, offset, offset + ahead * width), offset
  end
  return w.chunk, offset - w.chunk_offset + 1
end

-- Returns the slots from first to last, packed.
local function packed_slots(w, first, last)
  local width, stored = w.shape.width, ''
  local slots = math.min(last, w.stored) - first + 1
  if slots > 0 then
    local chunk, at = locate(w, first, slots, w.stored - first + 1)
    stored = chunk:sub(at, at + slots * width - 1)
  end
  return stored .. w.tail:sub(math.max(0, first - 1 - w.stored) * width + 1, math.max(0, last - w.stored) * width)
end

-- Replaces the slots from first on with packed.
local function replace_slots(w, first, packed)
  w.stored = math.min(w.stored, first - 1)
  w.tail = w.tail:sub(1, (first - 1 - w.stored) * w.shape.width) .. packed
  w.count = w.stored + #w.tail / w.shape.width
end

-- Returns the time of entry i, and the sum from it to the end.
local function entry(w, i)
  if i > w.count then
    return w.newest, w.amount
  end
  local shape, time, before = w.shape, nil, nil
  if i > w.stored then
    time, before = decode(shape.format, w.tail, (i - w.stored - 1) * shape.width + 1)
  else
    time, before = decode(shape.format, locate(w, i, 1, SLOTS_PER_READ))
  end
  return w.newest - (w.newest - time) % shape.time_span,
    w.count - i + 1 + (w.running - before) % shape.sum_span + w.amount
end

-- Finds the first entry from low on that is later than time and from which at
-- most sum is left, or the place past the end. Returns it, its time and that sum.
-- It gallops, since the answer is nearly always close by.
local function search(w, low, time, sum)
  local high, step = w.count + 2, 1
  local found_time, found_sum = 0, 0
  while low < high do
    local i = low + step - 1
    if step == 0 or i >= high then
      i, step = math.floor((low + high) / 2), 0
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

-- Returns the slots from first to last in another shape, or for another running
-- surplus. Each slot's surplus keeps its distance from the running surplus.
local function repack(w, first, last, shape, running)
  local packed, old, old_running = packed_slots(w, first, last), w.shape, w.running
  if shape == old and running == old_running then
    return packed
  end
  local pieces, old_span, span = {}, old.sum_span, shape.sum_span
  for from = 0, last - first, SLOTS_PER_PACK do
    local slots = math.min(SLOTS_PER_PACK, last - first + 1 - from)
    local numbers = { decode(old.format:rep(slots), packed, from * old.width + 1) }
    for i = 2, 2 * slots, 2 do
      numbers[i] = (running - (old_running - numbers[i]) % old_span) % span
    end
    pieces[#pieces + 1] = encode(shape.format:rep(slots), unpack(numbers, 1, 2 * slots))
    repacked = repacked + slots
  end
  return table.concat(pieces)
end

-- Moves the newest entry to a slot, after widening the slots if its surplus needs that.
local function retire_newest(w)
  local surplus = w.used - w.count - 1
  if surplus >= w.shape.sum_span then
    local wider = slot_shape(w.size, bytes_for(surplus))
    w.tail = repack(w, 1, w.count, wider, w.running)
    w.shape, w.stored, w.expired, w.slots = wider, 0, 0, -1 -- with no slots left, save moves the key
  end
  w.tail, w.count = w.tail .. encode(w.shape.format, w.newest % w.shape.time_span, w.running), w.count + 1
  w.running = (w.running + w.amount - 1) % w.shape.sum_span
end

-- Takes what is owed from the entries that have slots, and removes those that this
-- empties. The slots between them are moved as they are, unless a surplus has gone.
local function refund_slots(w, owed)
  local stamps = {}
  for stamp in pairs(owed) do
    if stamp >= w.oldest and stamp < w.newest then
      stamps[#stamps + 1] = stamp
    end
  end
  table.sort(stamps)

  local first, from, pieces, running = nil, 1, {}, w.running
  for _, stamp in ipairs(stamps) do
    local i, time, sum = search(w, from, stamp - 1, MAX_USAGE)
    if time == stamp then
      local _, sum_after = entry(w, i + 1)
      local held = sum - sum_after
      local left = math.max(0, held - owed[stamp])
      if not first then
        first, from = i, i
      end
      pieces[#pieces + 1] = repack(w, from, left > 0 and i or i - 1, w.shape, running)
      running = (running - (held - math.max(1, left))) % w.shape.sum_span
      from, w.used = i + 1, w.used - (held - left)
    end
  end
  if first then
    pieces[#pieces + 1] = repack(w, from, w.count, w.shape, running)
    replace_slots(w, first, table.concat(pieces))
    w.running = running
    w.oldest = first == 1 and entry(w, 1) or w.oldest
  end
end

-- Takes what is owed from the newest entry. If the entry empties, the last slot takes its place.
local function refund_newest(w, owed)
  local amount = math.min(owed[w.newest] or 0, w.amount)
  w.amount, w.used = w.amount - amount, w.used - amount
  if w.amount == 0 and w.count > 0 then
    w.newest, w.amount = entry(w, w.count)
    w.running = (w.running - (w.amount - 1)) % w.shape.sum_span
    replace_slots(w, w.count, '')
  end
end

