// Package admin is the API with which operators see who is limited and free them.
package admin

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/telemetry"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/zone"
)

// ZonesPath is the root of the API.
const ZonesPath = "/sliding_ratelimit/zones"

// DefaultTop is how many keys top lists, unless asked for another limit.
const DefaultTop = 20

// maxBody has room for a key from a request header of 100 KB.
const maxBody = 256 << 10

// Zone is what the API needs of a running zone.
type Zone struct {
	Store, Mode string // descriptions
	StoreUp     bool

	Template *key.Template
	Limiter  *zone.Zone
	Table    *memory.Table
	Reporter *telemetry.Reporter
	Limits   *store.Limits
	Plans    map[string]*store.Limits // nil means unlimited
}

// Routes returns the API over the zones that the function finds running.
func Routes(zones func() map[string]*Zone) []caddy.AdminRoute {
	return []caddy.AdminRoute{{
		Pattern: "/sliding_ratelimit/",
		Handler: caddy.AdminHandlerFunc(func(w http.ResponseWriter, r *http.Request) error { return serve(w, r, zones()) }),
	}}
}

func failf(status int, format string, args ...any) error {
	return caddy.APIError{HTTPStatus: status, Err: fmt.Errorf(format, args...)}
}

func serve(w http.ResponseWriter, r *http.Request, zones map[string]*Zone) error {
	rest, _ := strings.CutPrefix(strings.TrimSuffix(r.URL.Path, "/"), ZonesPath)
	if rest == "" {
		return answer(w, r, http.MethodGet, func(*http.Request) ([]ZoneInfo, error) { return list(zones), nil })
	}
	parts := strings.Split(rest, "/")
	if len(parts) == 3 && parts[0] == "" {
		switch z := zones[parts[1]]; {
		case z == nil:
			return failf(http.StatusNotFound, "there is no zone %q; the zones are %q", parts[1], slices.Sorted(maps.Keys(zones)))
		case parts[2] == "top":
			return answer(w, r, http.MethodGet, z.top)
		case parts[2] == "inspect":
			return answer(w, r, http.MethodPost, z.inspect)
		case parts[2] == "reset":
			return answer(w, r, http.MethodPost, z.reset)
		}
	}
	return failf(http.StatusNotFound, "there is no such route; use %s, or %[1]s/<zone>/ and top, inspect or reset", ZonesPath)
}

func answer[Reply any](w http.ResponseWriter, r *http.Request, method string, handle func(*http.Request) (Reply, error)) error {
	if r.Method != method {
		w.Header().Set("Allow", method)
		return failf(http.StatusMethodNotAllowed, "this route takes %s", method)
	}
	r.Body = http.MaxBytesReader(w, r.Body, maxBody)
	reply, err := handle(r)
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	return json.NewEncoder(w).Encode(reply)
}

func list(zones map[string]*Zone) []ZoneInfo {
	infos := []ZoneInfo{}
	for _, name := range slices.Sorted(maps.Keys(zones)) {
		z := zones[name]
		stats := z.Table.Stats()
		info := ZoneInfo{
			Name: name, Algorithm: z.Limits.Algorithm.String(), Key: z.Template.String(), Rates: rates(z.Limits), Plans: map[string][]Rate{},
			Mode: z.Mode, Store: z.Store, StoreUp: z.StoreUp, Keys: stats.Keys, Bytes: stats.Bytes,
		}
		for value, limits := range z.Plans {
			info.Plans[value] = rates(limits)
		}
		infos = append(infos, info)
	}
	return infos
}

func rates(limits *store.Limits) []Rate {
	list := []Rate{}
	for _, w := range cmp.Or(limits, &store.Limits{}).Windows {
		list = append(list, Rate{Limit: w.Limit, Window: rate.FormatDuration(w.Size)})
	}
	return list
}

func identity(k key.Key) Identity { return Identity{Key: k.String(), Fingerprint: k.Digest.String()} }

func (z *Zone) top(r *http.Request) ([]TopKey, error) {
	limit, err := strconv.Atoi(cmp.Or(r.URL.Query().Get("limit"), strconv.Itoa(DefaultTop)))
	if err != nil || limit < 1 {
		return nil, failf(http.StatusBadRequest, "limit must be a whole number above 0")
	}
	keys := []TopKey{}
	for _, k := range z.Reporter.Top(limit) {
		keys = append(keys, TopKey{Identity: identity(k.Key), Refusals: k.Refusals, Window: k.Window, LastRefused: k.Ago / 1000})
	}
	return keys, nil
}

func (z *Zone) inspect(r *http.Request) (Usage, error) {
	k, plan, err := z.selected(r)
	if err != nil {
		return Usage{}, err
	}
	usage := Usage{Zone: z.Limits.Zone, Identity: identity(k), Plan: plan, Windows: []WindowUsage{}}
	limits, listed := z.Plans[plan]
	if !listed {
		limits, usage.Plan = z.Limits, ""
	}
	if usage.Unlimited = limits == nil; usage.Unlimited {
		return usage, nil
	}

	found, err := z.Limiter.Inspect(k.Digest, limits)
	if err != nil {
		return Usage{}, failf(http.StatusServiceUnavailable, "asking %s: %w", z.Store, err)
	}
	for i, rate := range rates(limits) {
		s := found.Statuses[i]
		usage.Windows = append(usage.Windows, WindowUsage{Rate: rate, Used: s.Used, Remaining: s.Remaining, Reset: headers.Seconds(s.Reset)})
	}
	usage.Banned, usage.BanEndsIn = found.BanLeft > 0, headers.Seconds(found.BanLeft)
	return usage, nil
}

func (z *Zone) reset(r *http.Request) (ResetResult, error) {
	k, _, err := z.selected(r)
	if err != nil {
		return ResetResult{}, err
	}
	if err := z.Limiter.Reset(k.Digest, z.Limits); err != nil {
		return ResetResult{}, failf(http.StatusServiceUnavailable, "the key was reset on this node only, not in %s: %w", z.Store, err)
	}
	return ResetResult{Zone: z.Limits.Zone, Identity: identity(k), Reset: true, Shared: z.Limiter.Shared != nil}, nil
}

// selected reads the key in the request's body. Its errors quote nothing from
// there, since Caddy logs them and the key may be a secret.
func (z *Zone) selected(r *http.Request) (k key.Key, plan string, err error) {
	const forms = `{"key": "value"} (or a list of values), {"ip": "address"} or {"fingerprint": "digits"}, and optionally "plan"`
	body, err := io.ReadAll(r.Body)
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return k, "", failf(http.StatusRequestEntityTooLarge, "the body is over %d bytes", maxBody)
	}
	var s Selector
	if err != nil || !json.Valid(body) || caddy.StrictUnmarshalJSON(body, &s) != nil {
		return k, "", failf(http.StatusBadRequest, "the body must be JSON: %s", forms)
	}

	switch hasKey := len(s.Key) > 0 && !slices.Contains(s.Key, ""); {
	case hasKey && s.IP+s.Fingerprint == "":
		k, err = z.Template.FromValues(s.Key)
	case s.IP != "" && s.Key == nil && s.Fingerprint == "":
		k, err = z.Template.FromAddress(s.IP)
	case s.Fingerprint != "" && s.Key == nil && s.IP == "":
		k, err = key.FromFingerprint(s.Fingerprint)
	default:
		err = errors.New("give exactly one of " + forms)
	}
	if err != nil {
		return k, "", failf(http.StatusBadRequest, "%w", err)
	}
	return k, s.Plan, nil
}
