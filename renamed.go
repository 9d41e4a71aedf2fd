package slidingratelimit

import (
	"slices"

	"go.uber.org/zap"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/zone"
)

// This file keeps operators' bans in force when an edit changes an unnamed zone's derived name.

// renaming is an unnamed zone that a reload has ended, and the zone that replaces it, or nil if that is unclear.
type renaming struct{ from, to *zone.Zone }

// renamings takes a zone for an edited one only if it is the only new zone, and just one unnamed zone is gone.
func (a *app) renamings(running *app) (found []renaming) {
	added := slices.DeleteFunc(a.Names(), func(name string) bool { return running.zones[name] != nil })
	for _, name := range running.Names() {
		if a.zones[name] == nil && familyPattern.MatchString(name) {
			found = append(found, renaming{from: running.Zone(name)})
		}
	}
	if len(found) == 1 && len(added) == 1 {
		found[0].to = a.Zone(added[0])
	}
	return found
}

// carryBans leaves grants behind, since the new zone may be an unrelated one that a grant would open.
func (r renaming) carryBans() {
	_ = r.from.Limiter.Overrides.Refresh() // if the store fails, the node's copy stands
	var bans, grants int
	for _, o := range r.from.Limiter.Overrides.All() {
		if o.Ban != nil {
			bans++
		}
		if o.Grant != nil {
			grants++
		}
	}
	var err error
	if bans > 0 && r.to != nil {
		if err = r.to.Limiter.Overrides.CopyBans(r.from.Limiter.Overrides); err == nil {
			bans, err = 0, r.to.Overridden(store.Key{})
			r.to.Logger.Info("operators' bans carried over", zap.String("from", r.from.Name))
		}
	}
	if bans+grants > 0 {
		r.from.Logger.Warn("operators' bans or grants stay with this zone, which the config no longer has; if it was only edited, give it this name as its zone",
			zap.Int("bans", bans), zap.Int("grants", grants), zap.Error(err))
	}
}
