package algorithms

// EntryTime returns the time under which a log files a charge made at now.
// The log has the given number of live entries, and the last is at newest.
//
// A log that could outgrow maxEntries rounds times up to coarser steps, so
// that neighbours merge. Rounding up returns quota late, never early. The
// count of entries matters for charges that are forced past a small limit.
func EntryTime(w Window, maxEntries, entries, newest, now int64) int64 {
	if w.Limit > maxEntries || entries >= maxEntries {
		step := (w.Size + maxEntries - 1) / maxEntries
		now = (now + step - 1) / step * step
	}
	if entries == 0 {
		return now
	}
	return max(now, newest)
}
