package storetest

import (
	"context"
	"fmt"
	"maps"
	"strconv"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

func (tl *timeline) surveys(want string) {
	tl.Helper()
	found := store.FoundIn(tl.key, &tl.do(store.Survey, 0, 0, nil).Result)
	if got := fmt.Sprint(found.Usage, " ", found.BanLeft); got != want {
		tl.Errorf("at %d ms, the usage and the ban are %s; want %s", tl.clock.Load()-epoch, got, want)
	}
}

func (tl *timeline) scan(ctx context.Context, step store.Step) error {
	return tl.nodes[0].(store.Scanner).Scan(ctx, tl.limits, step)
}

func surveyTimelines(t *testing.T, h Harness) {
	h.story(t, "a survey finds every window size, and changes nothing", bothAlgorithms, rates("5/1m"), func(tl *timeline) {
		tl.surveys("[] 0")
		tl.with("9/1h", "9/1s").take(3)
		tl.take(2).ban(90 * second)
		stored := h.Dump(tl.T, tl.limits.Zone)
		tl.surveys("[{1000 3} {60000 2} {3600000 3}] 90000")
		tl.at(30 * second).surveys("[{60000 2} {3600000 3}] 60000")
		if h.Dump(tl.T, tl.limits.Zone) != stored {
			tl.Error("the survey wrote")
		}
		tl.limits.NoBans = true
		tl.surveys("[{60000 2} {3600000 3}] 0")
		tl.at(2 * hour).surveys("[] 0")
	})
	h.story(t, "a survey weighs a counter's last bucket", []algorithms.Algorithm{algorithms.Counter}, rates("100/1m"), func(tl *timeline) {
		tl.take(40)
		tl.at(75 * second).take(1)
		tl.surveys("[{60000 31}] 0")
	})
	h.story(t, "surveys among takes of the same key disturb none", bothAlgorithms, rates("100/1m"), func(tl *timeline) {
		parallel(16, func(worker int) {
			for range 10 {
				if worker%2 == 0 {
					tl.take(1).admitted()
				} else if usage := tl.do(store.Survey, 0, 0, nil).Usage; len(usage) > 1 || len(usage) == 1 && usage[0].Used > 80 {
					tl.Errorf("a survey found %v", usage)
				}
			}
		})
		tl.surveys("[{60000 80}] 0")
	})
	h.story(t, "a scan finds the zone's keys and no others", bothAlgorithms, rates("9999/1m"), func(tl *timeline) {
		const keys = 700
		want := map[store.Key]string{}
		for i := range int64(keys) {
			want[keyOf(fmt.Sprint(i))] = fmt.Sprintf("[{60000 %d}] %d", i+1, i%2*minute)
		}
		parallel(keys/10, func(worker int) {
			for i := 10 * worker; i < 10*worker+10; i++ {
				tl.of(strconv.Itoa(i)).take(int64(i + 1)).ban(int64(i%2) * minute)
			}
		})
		if !h.Local {
			longer := tl.with("9/1m")
			longer.limits.Zone += "x"
			longer.take(1)
			tl.run(store.Op{Kind: store.Take, Key: keyOf("0"), Limits: tl.limits, Cost: 1, Tracking: &store.Tracking{InFlight: store.InFlight{ID: 1, Slot: true}, Life: minute}})
			tl.writes(store.MetadataOp{Names: []string{"a"}}, "text")
		}

		got, last := map[store.Key]string{}, 0.0
		err := tl.scan(tl.Context(), func(found []store.Found, done float64) {
			if len(found) > keys/2 || done < last {
				tl.Errorf("a step has %d keys, and goes from %g to %g", len(found), last, done)
			}
			for _, f := range found {
				got[f.Key] = fmt.Sprint(f.Usage, " ", f.BanLeft)
			}
			last = done
		})
		if err != nil || !maps.Equal(got, want) || last != 1 {
			tl.Errorf("found %d keys up to %g, and %v", len(got), last, err)
		}

		ctx, cancel := context.WithCancel(tl.Context())
		cancel()
		if tl.scan(ctx, func([]store.Found, float64) {}) == nil {
			tl.Error("a scan went on after it was cancelled")
		}
	})
}
