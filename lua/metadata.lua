-- Reads or writes the metadata in KEYS, in one step.
--
--   ARGV[1]    the time in Unix milliseconds, or 0 for the server's
--   ARGV[2]    '1' if nothing is written unless the first text is ARGV[3]
--   ARGV[4...] for each key to write, its text and its life in milliseconds
--
-- The reply is the time, and whether it wrote or else the texts.

local clock = tonumber(ARGV[1])
if clock == 0 then
  local time = redis.call('TIME')
  clock = time[1] * 1000 + math.floor(time[2] / 1000)
end

local function read(key)
  return redis.call('GET', key) or ''
end

if #ARGV == 3 then
  local reply = { clock }
  for k, key in ipairs(KEYS) do
    reply[k + 1] = read(key)
  end
  return reply
elseif ARGV[2] == '1' and read(KEYS[1]) ~= ARGV[3] then
  return { clock, 0 }
end

-- A script that fails is not undone, so the key that guards the others is written last.
for k = #KEYS, 1, -1 do
  local text, life = ARGV[2 + 2 * k], ARGV[3 + 2 * k]
  redis.call('DEL', KEYS[k]) -- a server that is full lets a script write once it has deleted
  if text ~= '' then
    redis.call('SET', KEYS[k], text, 'PX', life)
  end
end
return { clock, 1 }
