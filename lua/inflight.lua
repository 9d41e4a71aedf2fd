
-- A key's in-flight records are one string beside it, in the order of their expiry.
-- internal/store/ledger/inflight_encoding.go gives a record's layout, and is what reads them.

local RECORD_BYTES, BEFORE_SLOT, BEFORE_ID, BEFORE_END = 32, 1, 2, 26
local STORED_RECORD = '<BBc8I4I6I6I6'
local TRACKING, TRACKING_BYTES = '<HHBBBBBBc8I4I6I6I6', 40
local TRACKING_HEAD = '<xxxxBBxxxBc8' -- whether it writes, does so only if admitted, its slot and its ID

-- Removes the records that have expired, or that begin at the given offsets.
local function without(records, offsets)
  local from = 1
  while from <= #records and decode('<I6', records, from + BEFORE_END) <= clock do
    from = from + RECORD_BYTES
  end
  if not offsets then
    return from == 1 and records or records:sub(from)
  end
  table.sort(offsets)
  local kept = {}
  for i, at in ipairs(offsets) do
    kept[i] = records:sub(from, at - 1)
    from = math.max(from, at + RECORD_BYTES)
  end
  return table.concat(kept) .. records:sub(from)
end

-- The records of the key at hand.
local records

-- Reads a key's records, and takes out the records that its trackings replace. The trackings lie
-- between two offsets in packed. A slot that a tracking frees is thus there for the same script's takes.
local function load_records(key, packed, from, stop, count_slots)
  records = call('GET', key) or ''
  if #records % RECORD_BYTES ~= 0 then
    error(CORRUPT, 0)
  end
  local offsets, running = nil, 0
  for at = from, stop - 1, TRACKING_BYTES do
    local writes, admits, slot, id = decode(TRACKING_HEAD, packed, at)
    if writes == 1 and admits == 0 then
      running = running + slot
      -- An ID is random, so a search for it skips through the bytes.
      local id_at = records:find(id, 1, true)
      if id_at and (id_at - BEFORE_ID) % RECORD_BYTES == 1 then
        offsets = offsets or {}
        offsets[#offsets + 1] = id_at - BEFORE_ID
      end
    end
  end
  records = without(records, offsets)
  if count_slots then
    local byte = string.byte
    for at = 1 + BEFORE_SLOT, #records, RECORD_BYTES do
      running = running + byte(records, at)
    end
  end
  return running
end

-- Adds the new records. Returns the key's results, followed by its records if any call reads them.
local function save_records(key, packed, from, stop, results)
  local added, read, lasts = ''
  for at = from, stop - 1, TRACKING_BYTES do
    local result_at, position, writes, admits, charges, reads, version, slot, id, generation, amount, time, life = decode(TRACKING, packed, at)
    local succeeded, generation_now, now = decode('<ddd', results, result_at)
    read = read or reads == 2 or reads == 1 and position > succeeded
    if writes == 1 and (admits == 0 or position <= succeeded) then
      lasts = life
      if charges == 1 then
        generation, time = generation_now, now
      end
      if amount > 0 or slot == 1 then
        added = added .. encode(STORED_RECORD, version, slot, id, generation, amount, time, clock + life)
      end
    end
  end

  if lasts then
    records, wrote = records .. added, true
    if records == '' then
      call('DEL', key)
    else
      call('SET', key, records, 'PX', lasts)
    end
  end
  repacked = repacked + #records / RECORD_BYTES
  return read and results .. records or results
end

-- Returns the pending charges of the loaded records.
local function pending_charges()
  local pending = {}
  for at = 1, #records, RECORD_BYTES do
    local _, _, _, generation, amount, time = decode(STORED_RECORD, records, at)
    pending[#pending + 1] = { generation = generation, amount = amount, time = time }
  end
  return pending
end

return load_records, save_records, pending_charges
