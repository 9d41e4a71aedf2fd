package memory

// isLong reports whether a record has a long window, a ban or a history of bans.
func (t *Table) isLong(r *record, now int64) bool {
	return r.ledger.HasLongUsage(now) || r.ledger.BannedUntil() > now || t.bans.Load(r.key).Ends > now
}

// trackLong follows any change that can give a record its first long window or ban.
// A history begins with a ban, so it need not be looked up.
func (t *Table) trackLong(r *record, now int64) {
	if !t.heldLong.Load() && (r.ledger.BannedUntil() > now || r.ledger.HasLongUsage(now)) {
		t.heldLong.Store(true)
	}
}
