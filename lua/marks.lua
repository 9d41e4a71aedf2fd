
-- A key's marks are one string beside it, in the order of their expiry.
-- internal/store/ledger/marks.go gives a mark's layout, and is what reads them.

local MARK_BYTES, BEFORE_ID, BEFORE_END = 31, 1, 25
local STORED_MARK = '<Bc8I4I6I6I6'
local MARKING = '<HHBBBBBc8I4I6I6I6'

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

-- Runs the markings that lie between two places in packed. Returns the key's results,
-- followed by its marks if any call reads them.
return function(key, results, packed, at, stop)
  local marks = call('GET', key) or ''
  if #marks % MARK_BYTES ~= 0 then
    error(CORRUPT, 0)
  end
  local places, added, read, lasts
  while at < stop do
    local result_at, turn, writes, admits, charges, reads, version, id, generation, amount, time, life
    result_at, turn, writes, admits, charges, reads, version, id, generation, amount, time, life, at = decode(MARKING, packed, at)
    local succeeded, generation_now, now = decode('<ddd', results, result_at)
    read = read or reads == 1 and turn > succeeded
    if writes == 1 and (admits == 0 or turn <= succeeded) then
      lasts = life
      -- An ID is random, so a search for it skips through the bytes.
      local id_at = admits == 0 and marks:find(id, 1, true)
      if id_at and (id_at - BEFORE_ID) % MARK_BYTES == 1 then
        places = places or {}
        places[#places + 1] = id_at - BEFORE_ID
      end
      if charges == 1 then
        generation, time = generation_now, now
      end
      if amount > 0 then
        added = (added or '') .. encode(STORED_MARK, version, id, generation, amount, time, clock + life)
      end
    end
  end

  if lasts then
    marks = without(marks, places) .. (added or '')
    if marks == '' then
      call('DEL', key)
    else
      call('SET', key, marks, 'PX', lasts)
    end
  end
  repacked = repacked + #marks / MARK_BYTES
  return read and results .. marks or results
end
