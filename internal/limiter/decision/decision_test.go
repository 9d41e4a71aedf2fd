package decision

import (
	"fmt"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

var limits = store.Limits{}.WithRates([]algorithms.Window{{Limit: 5, Size: 1000}, {Limit: 50, Size: 60_000}, {Limit: 2, Size: store.Concurrent}})

func of(outcome Outcome, statuses ...algorithms.Status) Decision {
	return New(outcome, limits, func(i int) algorithms.Status { return statuses[i] })
}

func TestTheCauseIsTheLongestWaitAndThenTheEmptiestWindow(t *testing.T) {
	for name, c := range map[string]struct {
		statuses []algorithms.Status
		size     int64
	}{
		"a wait":            {[]algorithms.Status{{Wait: 900}, {Wait: 30_000}, {}}, 60_000},
		"a wait for a slot": {[]algorithms.Status{{Remaining: 1}, {Remaining: 1}, {Wait: BusyWait}}, store.Concurrent},
		"the least left":    {[]algorithms.Status{{Remaining: 2}, {Remaining: 3}, {}}, 1000},
		"the later reset":   {[]algorithms.Status{{Remaining: 2, Reset: 5}, {Remaining: 2, Reset: 6}, {}}, 60_000},
	} {
		if got := of(Refused, c.statuses...).Cause().Size; got != c.size {
			t.Errorf("%s: the cause has size %d; want %d", name, got, c.size)
		}
	}
}

func TestABanEmptiesEveryRateAndAges(t *testing.T) {
	d := of(Allowed, algorithms.Status{Used: 1, Remaining: 4, Reset: 700}, algorithms.Status{Used: 50, Reset: 9000, Wait: 9000}, algorithms.Status{Remaining: 2})
	banned := d.UnderBan(5000)
	if got := fmt.Sprint(banned.Passes(), banned.Status(0), banned.Status(1), banned.Wait()); got != "false {1 0 5000 5000} {50 0 9000 9000} 9000" {
		t.Errorf("under the ban: %s", got)
	}
	if later := banned.Aged(6000); later.Banned() || later.Wait() != 3000 || d.Status(0).Remaining != 4 {
		t.Errorf("after it: %+v, from %+v", later, d)
	}
	if never := banned.ForCost(6); never.Wait() != algorithms.Never || never.Cause().Size != 1000 {
		t.Errorf("for a cost above a limit: %+v", never)
	}
	if alone := OfBan(nil, 5000); alone.Rates() != 0 || alone.Wait() != 5000 {
		t.Errorf("with no limits: %+v", alone)
	}
}
