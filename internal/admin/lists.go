package admin

import (
	"cmp"
	"net/http"
	"slices"
	"strconv"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/override"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/zone"
)

// DefaultTop is how many keys top lists, and DefaultBans how many automatic bans are listed,
// unless a request asks for another limit.
const DefaultTop, DefaultBans = 20, 10_000

const (
	// mostScanned bounds the list of a scan, and so its memory.
	mostScanned = 100_000
)

func limitOf(r *http.Request, usual, least int) (int, error) {
	limit, err := strconv.Atoi(cmp.Or(r.URL.Query().Get("limit"), strconv.Itoa(usual)))
	if err != nil || limit < least {
		return 0, failf(http.StatusBadRequest, "limit must be a whole number above 0")
	}
	return limit, nil
}

func top(w http.ResponseWriter, r *http.Request, z *zone.Zone) error {
	switch r.URL.Query().Get("by") {
	case "", "refusals":
		return mostRefused(w, r, z)
	case "usage":
		return scanning(heaviest)(w, r, z)
	}
	return failf(http.StatusBadRequest, "by must be refusals or usage")
}

func mostRefused(w http.ResponseWriter, r *http.Request, z *zone.Zone) error {
	limit, err := limitOf(r, DefaultTop, 1)
	if err != nil {
		return err
	}
	keys := []TopKey{}
	for _, k := range z.Reporter.Top(limit) {
		keys = append(keys, TopKey{Identity: identity(k.Key), Refusals: k.Refusals, Window: k.Window, LastRefused: k.Ago / 1000})
	}
	return writeJSON(w, keys)
}

// mostUsed returns the window in which a key has used most. The longest window wins a tie.
func mostUsed(f store.Found) (most store.Usage) {
	for _, u := range f.Usage {
		if u.Used >= most.Used {
			most = u
		}
	}
	return most
}

func heaviest(s *scan) (keys []HeavyKey, err error) {
	if err := cmp.Or(s.readLimit(DefaultTop, 1), s.refresh()); err != nil {
		return nil, err
	}
	found, err := s.leaders(func(f store.Found) int64 { return mostUsed(f).Used })
	for i, id := range identities(s.zone, found) {
		most := mostUsed(found[i])
		keys = append(keys, HeavyKey{id, most.Used, rate.FormatSize(most.Size)})
	}
	return keys, err
}

// bans lists operators' bans, and then automatic bans. If the store fails, it still returns the
// operators' bans that this node knows.
func bans(s *scan) (list []Ban, err error) {
	if err := s.readLimit(DefaultBans, 0); err != nil {
		return nil, err
	}
	err = s.refresh()
	for digest, o := range s.zone.Limiter.Overrides.All() {
		if o.Ban != nil {
			list = append(list, Ban{Identity: identity(key.Stored(digest, o.Address)), Term: termOf(o, o.Ban)})
		}
	}
	slices.SortFunc(list, func(a, b Ban) int { return longerFirst(a.Identity, a.Term, b.Identity, b.Term) })
	// An address may be banned as a key's text too.
	list = slices.CompactFunc(list, func(a, b Ban) bool { return a.Key == b.Key && a.Term == b.Term })
	if err != nil || !s.zone.HasBans() || s.limit == 0 {
		return list, err
	}
	found, err := s.leaders(func(f store.Found) int64 { return f.BanLeft })
	for i, id := range identities(s.zone, found) {
		list = append(list, Ban{id, Term{EndsIn: headers.Seconds(found[i].BanLeft)}, true})
	}
	return list, err
}

func grants(s *scan) (list []Grant, err error) {
	err = s.refresh()
	for digest, o := range s.zone.Limiter.Overrides.All() {
		if o.Grant != nil {
			list = append(list, Grant{identity(key.Stored(digest, o.Address)), grantOf(o)})
		}
	}
	slices.SortFunc(list, func(a, b Grant) int { return longerFirst(a.Identity, a.Term, b.Identity, b.Term) })
	return list, err
}

func longerFirst(a Identity, aTerm Term, b Identity, bTerm Term) int {
	return cmp.Or(cmp.Compare(bTerm.EndsIn, aTerm.EndsIn), cmp.Compare(a.Key, b.Key))
}

func termOf(o override.InForce, t *override.Term) Term {
	return Term{headers.Seconds(o.Left(t)), t.Reason}
}

func grantOf(o override.InForce) Granted {
	return Granted{termOf(o, &o.Grant.Term), rate.FormatAll(o.Grant.Rates), len(o.Grant.Rates) == 0}
}

// identities names the keys that a scan found. A key is shown as its address if its usage, a ban or a
// grant has stored the address.
func identities(z *zone.Zone, found []store.Found) []Identity {
	ids, _ := mapInParallel(found, func(f store.Found) (Identity, error) { // none fails
		address := z.Limiter.Overrides.Of(f.Key).Address
		if !address.IsValid() {
			address = z.Limiter.Address(f.Key, z.Limits())
		}
		return identity(key.Stored(f.Key, address)), nil
	})
	return ids
}
