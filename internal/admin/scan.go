package admin

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/zone"
)

// Progressive is the media type that a request accepts to get a scan's progress, as lines of Progress.
const Progressive = "application/x-ndjson"

// omittedHeader has the number of keys that a plain list leaves out.
const omittedHeader = "Sliding-Ratelimit-Omitted"

const progressEvery = 100 * time.Millisecond

// scan is a request for a list that may need a walk over a zone's keys, and may come out incomplete.
type scan struct {
	zone    *zone.Zone
	request *http.Request
	report  func(done float64)

	limit   int
	omitted int
}

// scanning serves a list: as it is, or as the last of the lines that tell of its progress.
func scanning[Item any](list func(*scan) ([]Item, error)) zoneHandler {
	return func(w http.ResponseWriter, r *http.Request, z *zone.Zone) error {
		s, progressive := &scan{zone: z, request: r}, r.Header.Get("Accept") == Progressive
		writeLine := func(p Progress[Item]) error {
			w.Header().Set("Content-Type", Progressive)
			return cmp.Or(json.NewEncoder(w).Encode(p), http.NewResponseController(w).Flush())
		}
		reported := time.Now()
		s.report = func(done float64) {
			if progressive && time.Since(reported) >= progressEvery {
				reported = time.Now()
				_ = writeLine(Progress[Item]{Done: done}) // a client that has left ends the request's context
			}
		}

		items, err := list(s)
		items = append([]Item{}, items...)
		switch failure, _ := errors.AsType[caddy.APIError](err); {
		case progressive && failure.HTTPStatus != http.StatusBadRequest:
			last := Progress[Item]{Done: 1, List: items, Omitted: s.omitted}
			if err != nil {
				last.Error = err.Error()
			}
			return writeLine(last)
		case err != nil:
			return err
		}
		w.Header().Set(omittedHeader, strconv.Itoa(s.omitted))
		return writeJSON(w, items)
	}
}

func (s *scan) readLimit(usual, least int) (err error) {
	s.limit, err = limitOf(s.request, usual, least)
	if s.limit > mostScanned {
		return failf(http.StatusBadRequest, "a limit of %d is too high; the most is %d", s.limit, mostScanned)
	}
	return err
}

func (s *scan) refresh() error {
	if err := s.zone.Limiter.Overrides.Refresh(); err != nil {
		return storeFailed(s.zone, fmt.Errorf("%w; only what this node last heard of can be listed", err))
	}
	return nil
}

// leaders returns the keys with the highest scores above 0, in order. It holds twice the limit at most.
func (s *scan) leaders(score func(store.Found) int64) ([]store.Found, error) {
	kept, scored, toBeat := map[store.Key]store.Found{}, 0, int64(0)
	ranked := func() []store.Found {
		return slices.SortedFunc(maps.Values(kept), func(a, b store.Found) int {
			return cmp.Or(cmp.Compare(score(b), score(a)), bytes.Compare(a.Key[:], b.Key[:]))
		})
	}
	err := s.zone.Limiter.Scan(s.request.Context(), s.zone.Limits(), func(found []store.Found, done float64) {
		for _, f := range found {
			if _, again := kept[f.Key]; score(f) > 0 && !again {
				scored++
			}
			if score(f) > toBeat {
				kept[f.Key] = f
			}
			if len(kept) == 2*s.limit {
				all := ranked()
				toBeat = score(all[s.limit-1])
				for _, loser := range all[s.limit:] {
					delete(kept, loser.Key)
				}
			}
		}
		s.report(done)
	})
	if err != nil {
		return nil, failf(http.StatusServiceUnavailable, "scanning %s: %w", s.zone.Store, err)
	}
	leaders := ranked()[:min(len(kept), s.limit)]
	s.omitted = scored - len(leaders)
	return leaders, nil
}
