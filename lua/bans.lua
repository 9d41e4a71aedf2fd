
-- A ban with terms is alone in its script, apart from other bans of the same key.
-- internal/store/ban.go gives the formats, and is what the other stores run.
--
--   KEYS[2], KEYS[3]  the key's history of bans, and its address
--   ARGV[4]           the address, or ''
--   ARGV[5...]        the ends of a second ban, a third, and so on

local FIRST_REPEAT, MOST_BANS = 5, 255

-- Returns the end of the ban that op may begin, and how many earlier bans still count.
local function escalate(op)
  if #ARGV < FIRST_REPEAT then
    return op.amount
  end
  local bans, ends = (call('GET', KEYS[2]) or ''):match('^v1 (%d+) (%d+)')
  if not bans or tonumber(ends) <= clock or tonumber(bans) == 0 then
    return op.amount, 0
  end
  return tonumber(ARGV[math.min(FIRST_REPEAT + bans - 1, #ARGV)]), tonumber(bans)
end

local function save_ban_terms(op, earlier)
  if earlier then
    local ends = banned_until + op.life
    call('SET', KEYS[2], string.format('v1 %d %d', math.min(earlier + 1, MOST_BANS), ends), 'PX', ends - clock)
  end
  if ARGV[4] ~= '' then
    call('SET', KEYS[3], ARGV[4], 'PX', banned_until - clock)
  end
end
