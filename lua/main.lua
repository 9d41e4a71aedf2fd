
-- About 3 ms of work. After it, Redis gets to serve its other clients.
local MOST_REPACKED = 10000

local run_operations

local function run(key, operations)
  local stored, op = read(key), operations[1]
  if #operations == 1 and #op == 1 and op.kind == TAKE and op.amount == op.cost then
    local result = usual_take(key, stored, op)
    if result then
      return result
    end
  end
  run_operations = run_operations or require_operations()
  return run_operations(key, stored, operations)
end

local reply, parsed = { clock }, {}
local keys, lists, byte = KEYS, ARGV[2], string.byte
for k = 1, #keys do
  local list = byte(lists, k)
  parsed[list] = parsed[list] or parse(ARGV[list])
  local ran, results = pcall(run, keys[k], parsed[list])
  reply[k + 1] = ran and results or { error_text(results) }
  if repacked > MOST_REPACKED then
    break
  end
end
return reply
