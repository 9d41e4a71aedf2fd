
-- A script stops after repacking this many entries, about 3 ms, so that Redis can serve other clients.
local MOST_REPACKED = 10000

local run_operations

local function run(key, operations, running)
  local stored = read(key)
  local result = operations.usual and usual_take(key, stored, operations[1])
  if result then
    return result
  end
  run_operations = run_operations or require_operations()
  return run_operations(key, stored, operations, running)
end

-- The usual list has one rate and no slots, and is a lease or takes that charge what they cost.
local function parse_list(packed)
  local operations = parse(packed)
  local op = operations[1]
  operations.usual = #operations == 1 and #op == 1 and not op.slots and (op.kind == TAKE and op.amount == op.cost or op.kind == LEASE)
  return operations
end

local function error_text(failure)
  return type(failure) == 'table' and failure.err or tostring(failure)
end

local load_records, save_records, pending_charges
local trackings, tracking_at, records_key = ARGV[#ARGV], 1, #ARGV[2] + 1

-- Runs key k's operations, between the two halves of its trackings if it has any.
local function run_tracked(k, operations)
  local number, length, from = decode('<BH', trackings, tracking_at)
  if number ~= k then
    return run(KEYS[k], operations)
  end
  local key = KEYS[records_key]
  tracking_at, records_key = from + length, records_key + 1
  if not load_records then
    load_records, save_records, pending_charges = require_in_flight()
  end
  local running = load_records(key, trackings, from, tracking_at, operations.count_slots)
  if operations[1].kind == FORGIVE then
    operations[1].pending = pending_charges()
  end
  return save_records(key, trackings, from, tracking_at, run(KEYS[k], operations, running))
end

-- The record's calls may fail, as on a server that is full. Then the script has written nothing.
local commit_record = commit_life > 0 and KEYS[#KEYS]
if commit_record and redis.pcall('GET', commit_record) == 'closed' then
  error('the node has given up on this script', 0)
end

local reply, parsed, last_key = { clock }, {}, commit_record and #KEYS - 1 or #KEYS
local keys, lists, byte, pcall = KEYS, ARGV[2], string.byte, pcall
for k = 1, #lists do
  local list = byte(lists, k)
  local operations = parsed[list] or parse_list(ARGV[list])
  parsed[list] = operations
  local ran, results
  if records_key <= last_key and not operations.ban_terms then
    ran, results = pcall(run_tracked, k, operations)
  else
    ran, results = pcall(run, keys[k], operations)
  end
  reply[k + 1] = ran and results or { error_text(results) }
  if repacked > MOST_REPACKED then
    break
  end
end
if commit_record and wrote then
  redis.pcall('SET', commit_record, cmsgpack.pack(commit_number, reply), 'PX', commit_life)
end
return reply
