package inflight

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/fleettest"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

func TestMain(m *testing.M) { testserver.Main(m) }

type sharedLink struct{ *fleettest.Link }

func (sharedLink) Source() decision.Source { return decision.FromStore }

func (l sharedLink) Correct(op *store.Op, result *store.Result) error { return l.Do(op, result) }

// inStory runs a test on a key with 5 an hour and two slots.
func inStory(t *testing.T, test func(s *fleettest.Story, link sharedLink)) {
	counts := fleettest.Start(t, "redis")
	synctest.Test(t, func(t *testing.T) {
		rates := append(fleettest.Per(5, fleettest.Hour), algorithms.Window{Limit: 2, Size: store.Concurrent})
		test(fleettest.NewStory(t, counts, store.Limits{}, rates), sharedLink{&fleettest.Link{Store: counts}})
	})
}

func take(s *fleettest.Story, link sharedLink, cost int64, slot bool) (*store.Op, *store.Result) {
	op, result := &store.Op{Key: s.Key, Limits: s.Limits, Cost: cost, Amount: cost, Tracking: Track(link, cost, slot, true)}, new(store.Result)
	if err := link.Do(op, result); err != nil {
		s.Fatal(err)
	}
	return op, result
}

func judge(s *fleettest.Story, link sharedLink, cost, own int64) decision.Outcome {
	synctest.Wait()
	op, result := take(s, link, cost, false)
	pending := PendingIn(result, own, false)
	return pending.Judge(op, result).Outcome
}

func TestARecordIsKeptUpUntilItsChargeAndItsSlotAreGone(t *testing.T) {
	inStory(t, func(s *fleettest.Story, link sharedLink) {
		op, result := take(s, link, 4, true)
		record := Adopt(link, op, result)
		time.Sleep(time.Minute)
		s.HasCalled(link.Link, 1+12)
		if others, itself := judge(s, link, 2, 0), judge(s, link, 2, 4); others != decision.Busy || itself != decision.Refused {
			s.Errorf("another request gets outcome %d, and the same one %d", others, itself)
		}

		if err := record.Settle(&store.Op{Key: s.Key, Limits: s.Limits, Cost: 1}, result, true, false); err != nil || record.HasCharge() {
			s.Fatal(err)
		}
		time.Sleep(time.Minute)
		s.HasSlots(1)
		if got := judge(s, link, 2, 0); got != decision.Refused {
			s.Errorf("once it has settled, outcome %d", got)
		}

		record.FreeSlot()
		s.HasSlots(0)
		calls := link.Calls.Load()
		time.Sleep(time.Minute)
		s.HasCalled(link.Link, calls)
	})
}
