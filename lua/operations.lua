
-- Any operations on one key, which is read and written once. The algorithm's
-- ledger comes before this file, and defines:
--
--   load(key, stored)           sets generation, now and banned_until
--   window(size)                the key's usage of one window size, as of now
--   fits, charge, refund        on such a window
--   report(window, limit, cost) its reading
--   save(key)                   writes the key with its lifetime, or deletes it

-- A receipt from before a reset is for usage that is gone.
local function has_receipt(op)
  return generation ~= 0 and op.receipt == generation
end

-- Makes all the refunds, in one pass over each window. Returns whether there were any.
local function refund_all(operations)
  local owed = {} -- by window, then by stamp
  for _, op in ipairs(operations) do
    if op.kind == SETTLE and op.amount <= 0 and has_receipt(op) then
      for _, rate in ipairs(op) do
        local w = window(rate.size)
        owed[w] = owed[w] or {}
        owed[w][rate.stamp] = (owed[w][rate.stamp] or 0) - op.times * op.amount
      end
    end
  end
  for w, amounts in pairs(owed) do
    refund(w, amounts)
  end
  return next(owed) ~= nil
end

-- Returns how many of an operation's takes fit, one after another.
local function admissions(op)
  local most = op.times
  for _, rate in ipairs(op) do
    local w, least, trial = window(rate.size), 0, most
    while least < most do
      if fits(w, rate.limit, (trial - 1) * op.amount + op.cost) then
        least = trial
      else
        most = trial - 1
      end
      trial = math.ceil((least + most) / 2)
    end
  end
  return most
end

-- Returns how many times an operation succeeds, and the amount to charge for it.
local function decide(op)
  local banned = op.bans and banned_until > now
  if op.kind == SETTLE then
    return 0, op.amount > 0 and op.times * op.amount or 0
  elseif banned then
    return 0, 0
  elseif op.kind == BAN then
    return has_receipt(op) and op.amount > now and 1 or 0, 0
  end
  local admitted = admissions(op)
  return admitted, op.kind == ATTEMPT and op.amount or admitted * op.amount
end

return function(key, stored, operations)
  load(key, stored)
  local changed, results = refund_all(operations), {}
  for _, op in ipairs(operations) do
    local succeeded, amount = decide(op)
    if amount > 0 then
      generation, changed = generation ~= 0 and generation or fresh_generation, true
    elseif op.kind == BAN and succeeded > 0 then
      banned_until, changed = op.amount, true
    end

    results[#results + 1] = encode(RESULT, succeeded, generation, now, op.bans and banned_until or 0)
    for _, rate in ipairs(op) do
      local w = window(rate.size)
      local stamp = amount > 0 and charge(w, amount, rate.limit, op.max_entries) or 0
      results[#results + 1] = encode(READING, stamp, report(w, rate.limit, succeeded < op.times and op.cost or 0))
    end
  end
  if changed then
    save(key)
  end
  return table.concat(results)
end
