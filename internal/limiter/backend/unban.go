package backend

import "github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"

// Unban implements Backend.
func (l *Local) Unban(key store.Key, limits *store.Limits) (lifted bool, err error) {
	var result store.Result
	if err = l.Do(&store.Op{Kind: store.Unban, Key: key, Limits: limits, Cost: 1}, &result); result.OK {
		l.Table.TakeBackBan(key)
	}
	return result.OK, err
}

// Unban implements Backend.
func (r *Remote) Unban(key store.Key, limits *store.Limits) (lifted bool, err error) {
	_, _ = r.Fallback.Unban(key, limits)
	r.Cache.entries.Delete(key)
	var result store.Result
	if err := r.Do(&store.Op{Kind: store.Unban, Key: key, Limits: limits, Cost: 1}, &result); err != nil || !result.OK {
		return false, err
	}
	found, err := r.metadata(key, limits, store.MetadataOp{Names: []string{store.HistoryName}, Timed: true})
	if err != nil || found.Texts[0] == "" {
		return true, err
	}
	var write store.Write
	if history := store.ParseHistory(found.Texts[0]).Without(); history.Ends > found.Clock {
		write = store.Write{Text: history.Text(), Life: history.Ends - found.Clock}
	}
	_, err = r.metadata(key, limits, store.MetadataOp{Names: []string{store.HistoryName}, Writes: []store.Write{write}, Guarded: true, Expected: found.Texts[0]})
	return true, err
}
