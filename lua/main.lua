
-- About 3 ms of work. After it, Redis gets to serve its other clients.
local MOST_REPACKED = 10000

local run_operations

local function run(key, operations)
  local stored = read(key)
  local result = operations.usual and usual_take(key, stored, operations[1])
  if result then
    return result
  end
  run_operations = run_operations or require_operations()
  return run_operations(key, stored, operations)
end

-- Returns a key's results, followed by those of its marks.
local function run_marks(key, marks, results)
  for _, mark in ipairs(marks) do
    mark.admitted_amount = decode('<d', results, mark.result_at) * mark.amount_taken
  end
  return results .. run(key, marks)
end

-- Moves the operations on marks to a list of their own. Each notes where the result
-- of the operation before it will be, and how much that takes.
local function split_marks(mixed)
  local operations, marks, result_at, next_result_at = {}, {}, 1, 1
  for _, op in ipairs(mixed) do
    if op.kind == MARKING then
      local before = operations[#operations]
      op.result_at, op.amount_taken = result_at, (before.kind == TAKE or before.kind == ATTEMPT) and before.amount or 0
      marks[#marks + 1] = op
    else
      result_at, next_result_at = next_result_at, next_result_at + RESULT_BYTES + #op * RATE_RESULT_BYTES
      operations[#operations + 1] = op
    end
  end
  operations.marks = #marks > 0 and marks
  return operations
end

-- The usual list is takes of one rate, which charge what they cost.
local function parse_list(packed)
  local operations = parse(packed)
  if #operations > 1 then
    operations = split_marks(operations)
  end
  local op = operations[1]
  operations.usual = #operations == 1 and #op == 1 and op.kind == TAKE and op.amount == op.cost
  return operations
end

local function error_text(failure)
  return type(failure) == 'table' and failure.err or tostring(failure)
end

local reply, parsed = { clock }, {}
local keys, lists, byte, pcall = KEYS, ARGV[2], string.byte, pcall
local last_marks = #lists
for k = 1, #lists do
  local list = byte(lists, k)
  local operations = parsed[list] or parse_list(ARGV[list])
  parsed[list] = operations
  local ran, results = pcall(run, keys[k], operations)
  if operations.marks then
    last_marks = last_marks + 1
    if ran then
      ran, results = pcall(run_marks, keys[last_marks], operations.marks, results)
    end
  end
  reply[k + 1] = ran and results or { error_text(results) }
  if repacked > MOST_REPACKED then
    break
  end
end
return reply
