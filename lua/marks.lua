
-- A key's marks are one string beside it, in the order of their expiry.
-- internal/store/ledger/inflight.go gives a mark's layout, and is what reads them.

local MARK_BYTES, BEFORE_SLOT, BEFORE_ID, BEFORE_END = 32, 1, 2, 26
local STORED_MARK = '<BBc8I4I6I6I6'
local MARKING, MARKING_BYTES = '<HHBBBBBBc8I4I6I6I6', 40
local MARKING_HEAD = '<xxxxBBxxxBc8' -- whether it writes, does so only if admitted, its slot and its ID

-- Returns marks without those that have expired, or that begin at the given places.
local function without(marks, places)
  local from = 1
  while from <= #marks and decode('<I6', marks, from + BEFORE_END) <= clock do
    from = from + MARK_BYTES
  end
  if not places then
    return from == 1 and marks or marks:sub(from)
  end
  table.sort(places)
  local kept = {}
  for i, at in ipairs(places) do
    kept[i] = marks:sub(from, at - 1)
    from = math.max(from, at + MARK_BYTES)
  end
  return table.concat(kept) .. marks:sub(from)
end

-- Those of the key at hand.
local marks

-- Reads a key's marks, and takes out those that its markings replace. The markings lie between
-- two places in packed. A slot that one of them frees is thus there for the same script's takes.
local function load_marks(key, packed, from, stop, count_slots)
  marks = call('GET', key) or ''
  if #marks % MARK_BYTES ~= 0 then
    error(CORRUPT, 0)
  end
  local places, running = nil, 0
  for at = from, stop - 1, MARKING_BYTES do
    local writes, admits, slot, id = decode(MARKING_HEAD, packed, at)
    if writes == 1 and admits == 0 then
      running = running + slot
      -- An ID is random, so a search for it skips through the bytes.
      local id_at = marks:find(id, 1, true)
      if id_at and (id_at - BEFORE_ID) % MARK_BYTES == 1 then
        places = places or {}
        places[#places + 1] = id_at - BEFORE_ID
      end
    end
  end
  marks = without(marks, places)
  if count_slots then
    local byte = string.byte
    for at = 1 + BEFORE_SLOT, #marks, MARK_BYTES do
      running = running + byte(marks, at)
    end
  end
  return running
end

-- Adds the new marks. Returns the key's results, followed by its marks if any call reads them.
local function save_marks(key, packed, from, stop, results)
  local added, read, lasts = ''
  for at = from, stop - 1, MARKING_BYTES do
    local result_at, turn, writes, admits, charges, reads, version, slot, id, generation, amount, time, life = decode(MARKING, packed, at)
    local succeeded, generation_now, now = decode('<ddd', results, result_at)
    read = read or reads == 1 and turn > succeeded
    if writes == 1 and (admits == 0 or turn <= succeeded) then
      lasts = life
      if charges == 1 then
        generation, time = generation_now, now
      end
      if amount > 0 or slot == 1 then
        added = added .. encode(STORED_MARK, version, slot, id, generation, amount, time, clock + life)
      end
    end
  end

  if lasts then
    marks = marks .. added
    if marks == '' then
      call('DEL', key)
    else
      call('SET', key, marks, 'PX', lasts)
    end
  end
  repacked = repacked + #marks / MARK_BYTES
  return read and results .. marks or results
end

-- Returns the charges that the loaded marks show as open.
local function open_charges()
  local open = {}
  for at = 1, #marks, MARK_BYTES do
    local _, _, _, generation, amount, time = decode(STORED_MARK, marks, at)
    open[#open + 1] = { generation = generation, amount = amount, time = time }
  end
  return open
end

return load_marks, save_marks, open_charges
