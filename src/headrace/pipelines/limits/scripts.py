"""The two Lua scripts. Both take a stream's `settled` and `index` keys first."""

#: Then the receipts, and a hash for each window. A cell is one bucket's count in one window; the cells of a
#: window lie together. Nothing is written unless every passing record fits. The reply is `settled`, and if
#: they do not fit, each cell's count and the records that were charged before.
CHARGE = """
local now, windows, buckets, limits, sources, owners, offsets, passing = unpack(cmsgpack.unpack(ARGV[1]))
local CHUNK = 1000

local settled = tonumber(redis.call('GET', KEYS[1])) or 0
for _, window in ipairs(windows) do
  if window.due <= settled then return cmsgpack.pack({settled, {}, {}}) end
end

local counts, added = {}, {}
for w, window in ipairs(windows) do
  for from = window.first, window.last, CHUNK do
    local to = math.min(from + CHUNK - 1, window.last)
    local found = redis.call('HMGET', KEYS[3 + w], unpack(buckets, from, to))
    for i = 1, #found do
      counts[from + i - 1], added[from + i - 1] = tonumber(found[i]) or 0, 0
    end
  end
end

-- A partition's receipts: the offset below which all is committed, and the offsets from there on that passed.
local receipts = {}
for s, source in ipairs(sources) do
  local stored = redis.call('HGET', KEYS[3], source[1])
  local old = stored and cmsgpack.unpack(stored) or {0, {}}
  local own = {from = math.max(old[1], source[2]), list = {}, paid = {}}
  for _, offset in ipairs(old[2]) do
    if offset >= own.from then own.list[#own.list + 1], own.paid[offset] = offset, true end
  end
  receipts[s] = own
end

local free, short = {}, false
for record = 1, #offsets do
  local own, offset = receipts[owners[record]], offsets[record]
  -- Only a worker that has lost its partition asks below `from`, and it cannot commit.
  if offset < own.from or own.paid[offset] then
    free[#free + 1] = record - 1
  elseif passing[record] then
    for l = 1, #limits do
      local cell = limits[l].cells[record]
      if cell > 0 then
        added[cell] = added[cell] + 1
        short = short or counts[cell] + added[cell] > limits[l].most
      end
    end
    own.list[#own.list + 1] = offset
  end
end
if short then return cmsgpack.pack({settled, counts, free}) end

redis.call('ZADD', KEYS[2], now, KEYS[3])
for s, own in ipairs(receipts) do
  redis.call('HSET', KEYS[3], sources[s][1], cmsgpack.pack({own.from, own.list}))
end
local texts = {}
for w, window in ipairs(windows) do
  redis.call('ZADD', KEYS[2], window.due, KEYS[3 + w])
  for from = window.first, window.last, CHUNK do
    local changes, size = {}, 0
    for cell = from, math.min(from + CHUNK - 1, window.last) do
      if added[cell] > 0 then
        local count = counts[cell] + added[cell]
        texts[count] = texts[count] or string.format('%d', count)
        changes[size + 1], changes[size + 2], size = buckets[cell], texts[count], size + 2
      end
    end
    if size > 0 then redis.call('HSET', KEYS[3 + w], unpack(changes)) end
  end
end
return cmsgpack.pack({settled, {}, {}})
"""

#: Then the keys that seemed due. It deletes first, since a full Redis lets a script that has written go on.
DROP = """
local time = tonumber(ARGV[1])
for k = 3, #KEYS do
  if (tonumber(redis.call('ZSCORE', KEYS[2], KEYS[k])) or 0) <= time then
    redis.call('UNLINK', KEYS[k])
    redis.call('ZREM', KEYS[2], KEYS[k])
  end
end
if time > (tonumber(redis.call('GET', KEYS[1])) or 0) then redis.call('SET', KEYS[1], ARGV[1]) end
"""
