
-- Any operations on one key, which is read and written once. The algorithm's
-- ledger comes before this file, and defines:
--
--   load(key, stored)           sets generation, now and banned_until
--   window(size)                the key's usage of one window size, as of now
--   sizes()                     the window sizes that the key has
--   fits, charge, refund        on such a window
--   forgive(window, pending)    clears it, but for a list of pending charges
--   report(window, limit, cost) its reading
--   save(key)                   writes the key with its lifetime, or deletes it

-- A receipt from before a reset is for usage that is gone.
local function has_receipt(op)
  return generation ~= 0 and op.receipt == generation
end

-- Makes all the refunds, in one pass over each window. Returns whether there were any.
local function refund_all(operations)
  local owed -- by window, then by stamp
  for o = 1, #operations do
    local op = operations[o]
    if op.kind == SETTLE and op.amount <= 0 and has_receipt(op) then
      owed = owed or {}
      for _, rate in ipairs(op) do
        local w = window(rate.size)
        owed[w] = owed[w] or {}
        owed[w][rate.stamp] = (owed[w][rate.stamp] or 0) - op.times * op.amount
      end
    end
  end
  if not owed then
    return false
  end
  for w, amounts in pairs(owed) do
    refund(w, amounts)
  end
  return true
end

-- The windows of the operation at hand, by rate.
local op_windows = {}

-- Returns how many takes fit one after another, up to most. Each needs room for cost,
-- and charges amount.
local function admissions(op, most, cost, amount)
  for i = 1, #op do
    local least, trial = 0, most
    while least < most do
      if fits(op_windows[i], op[i].limit, (trial - 1) * amount + cost) then
        least = trial
      else
        most = trial - 1
      end
      trial = least < most and math.ceil((least + most) / 2)
    end
  end
  return most
end

-- Returns the size of a lease, or 0. If it is granted, what it carries over is given back.
local function lease(op)
  local granted = admissions(op, op.amount, LEASE_SHARE, LEASE_SHARE)
  if granted < op.cost then
    return 0
  end
  if op.carried > 0 and has_receipt(op) then
    for i = 1, #op do
      refund(op_windows[i], { [op[i].stamp] = op.carried })
    end
  end
  return granted
end

-- An in-flight record from before a reset is for usage that is gone.
local function forgive_all(op)
  local pending = {}
  for _, charge in ipairs(op.pending) do
    pending[#pending + 1] = charge.generation == generation and charge or nil
  end
  for i = 1, #op do
    forgive(op_windows[i], pending)
  end
end

-- How many of the key's slots are held.
local running

-- Returns how many times an operation succeeds, and the amount to charge for it.
local function decide(op)
  if op.kind == SETTLE then
    return 0, op.amount > 0 and op.times * op.amount or 0
  elseif op.kind == FORGIVE then
    forgive_all(op)
    return 0, 0
  elseif op.kind == UNBAN then
    return banned_until > now and 1 or 0, 0
  elseif op.bans and banned_until > now then
    return 0, 0
  elseif op.kind == BAN and op.receipt < 0 then
    op.amount = now + op.amount
    return op.amount > now and 1 or 0, 0
  elseif op.kind == BAN then
    return has_receipt(op) and op.amount > now and 1 or 0, 0
  elseif op.kind == LEASE then
    local granted = lease(op)
    return granted, granted
  end
  local most = op.claims and math.max(0, math.min(op.times, op.slots - running)) or op.times
  local admitted = admissions(op, most, op.cost, op.amount)
  if op.claims then
    running = running + admitted
  end
  return admitted, op.kind == ATTEMPT and most > 0 and op.amount or admitted * op.amount
end

-- The numbers of a key's results. They are packed together, since each new string
-- or table costs as much as a dozen other steps.
local results, formats = {}, {}

local function packed_results(n)
  formats[n] = formats[n] or '<' .. string.rep('d', n)
  return encode(formats[n], unpack(results, 1, n))
end

local function survey(op)
  local found = sizes()
  results[1], results[2], results[3], results[4] = #found, generation, now, op.bans and banned_until or 0
  for i, size in ipairs(found) do
    results[4 * i + 1], results[4 * i + 2], results[4 * i + 3], results[4 * i + 4] = size, report(window(size), 0, 0)
  end
  return packed_results(4 + 4 * #found)
end

return function(key, stored, operations, slots_held)
  running = slots_held
  load(key, stored)
  if operations[1].kind == SURVEY then
    return survey(operations[1])
  end
  local changed, n, began, earlier_bans = refund_all(operations), 0
  for o = 1, #operations do
    local op = operations[o]
    for i = 1, #op do
      op_windows[i] = window(op[i].size)
    end
    if operations.ban_terms and not began then
      op.amount, earlier_bans = escalate(op)
    end
    local succeeded, amount = decide(op)
    if amount > 0 then
      generation, changed = generation ~= 0 and generation or fresh_generation, true
    elseif op.kind == BAN and succeeded > 0 then
      generation = generation ~= 0 and generation or fresh_generation
      banned_until, changed, began = op.amount, true, op
    elseif op.kind == UNBAN and succeeded > 0 then
      banned_until, changed = 0, true
    elseif op.kind == FORGIVE then
      changed = generation ~= 0
    end

    results[n + 1], results[n + 2], results[n + 3], results[n + 4] = succeeded, generation, now, op.bans and banned_until or 0
    n = n + 4
    for i = 1, #op do
      local w, limit = op_windows[i], op[i].limit
      results[n + 1] = amount > 0 and charge(w, amount, op[i], op) or 0
      results[n + 2], results[n + 3], results[n + 4] = report(w, limit, succeeded < op.times and op.cost or 0)
      n = n + 4
    end
    if op.slots then
      results[n + 1], n = running, n + 1
    end
  end
  if changed then
    wrote = true
    save(key)
  end
  if began and operations.ban_terms then
    save_ban_terms(began, earlier_bans)
  end
  return packed_results(n)
end
