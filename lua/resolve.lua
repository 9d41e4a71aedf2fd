-- Tells what became of an operation whose script got no answer. main.lua writes the record.
--
--   KEYS[1]  the operation's key, by which a proxy routes
--   KEYS[2]  the script's commit record
--   ARGV     the script's number, the key's place in it, the first and last byte of the
--            operation's result, and a record's life in milliseconds
--
-- The reply is that result, or '' if the operation has not run.

local stored = redis.call('GET', KEYS[2])
if stored == 'closed' then
  return ''
elseif stored then
  local number, reply = cmsgpack.unpack(stored)
  if number == tonumber(ARGV[1]) then
    local results = reply[1 + tonumber(ARGV[2])]
    return type(results) == 'string' and results:sub(tonumber(ARGV[3]), tonumber(ARGV[4])) or ''
  end
end

-- The script may still be on its way.
redis.call('SET', KEYS[2], 'closed', 'PX', ARGV[5])
return ''
