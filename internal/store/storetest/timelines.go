package storetest

import (
	"slices"
	"strings"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

var (
	logOnly     = bothAlgorithms[:1]
	counterOnly = bothAlgorithms[1:]
)

func rates(list ...string) []string { return list }

func logTimelines(t *testing.T, h Harness) {
	h.story(t, "old entries fall out", logOnly, rates("5/1m"), func(tl *timeline) {
		for _, s := range []int64{3650, 3680, 3695, 3710} {
			tl.at(s * second).take(1).admitted()
		}
		tl.at(3720 * second).take(1).admitted().used(4).remaining(1).resets(20 * second)
	})
	h.story(t, "an entry exactly one window old no longer counts", logOnly, rates("5/1m"), func(tl *timeline) {
		tl.at(58*second).passes(5, 5)
		tl.at(62 * second).take(1).refused().waits(56 * second)
		tl.at(118*second - 1).take(1).refused().waits(1)
		tl.at(118 * second).take(1).admitted()
	})
	h.story(t, "costs", logOnly, rates("10/1m"), func(tl *timeline) {
		tl.take(1)
		tl.at(second).take(6)
		tl.take(5).refused().remaining(3).resets(59 * second).waits(minute)
		tl.take(3).admitted().remaining(0)
		tl.take(11).refused().waits(algorithms.Never)
	})
	for _, order := range [][]string{{"1/1s", "10/1m"}, {"10/1m", "1/1s"}} {
		h.story(t, "windows are charged together or not at all", logOnly, order, func(tl *timeline) {
			passed := tl.pressure(200, 15*second, 1)
			if len(passed) != 10 {
				tl.Errorf("%d passed; want 10", len(passed))
			}
			tl.at(15 * second).take(1).refused().waits(45 * second)
		})
	}
	h.story(t, "a lowered limit resets when remaining really rises", logOnly, rates("5/1m"), func(tl *timeline) {
		tl.pressure(second, 5*second, 1)
		tl.at(5 * second).with("2/1m").take(1).refused().used(5).resets(58 * second).waits(58 * second)
	})
	h.story(t, "few entries never pass the limit", logOnly, rates("20/1s"), func(tl *timeline) {
		tl.limits.MaxEntries = 4
		tl.at(1).take(1).resets(1249)
		tl.reset()
		tl.checkSpans(tl.pressure(7, 4*second, 1), 20, second)
	})
	h.story(t, "a limit above the default entries never passes it", logOnly, rates("20000/1s"), func(tl *timeline) {
		tl.checkSpans(tl.pressure(3, 3*second, 100), 200, second)
	})
}

// pressure sends a request at every interval, and returns when they passed.
func (tl *timeline) pressure(interval, until, cost int64) (passed []int64) {
	for now := int64(0); now < until; now += interval {
		if tl.at(now).take(cost).OK {
			passed = append(passed, now)
		}
	}
	return passed
}

// checkSpans checks that the busiest span holds exactly limit admissions.
func (tl *timeline) checkSpans(passed []int64, limit int, size int64) {
	busiest := 0
	for i, start := range passed {
		end, _ := slices.BinarySearch(passed, start+size)
		busiest = max(busiest, end-i)
	}
	if busiest != limit || len(passed) < 2*limit {
		tl.Errorf("the busiest span holds %d of %d admissions; want %d", busiest, len(passed), limit)
	}
}

// buckets fills the previous and the current minute, and stops elapsed into the latter.
func (tl *timeline) buckets(previous, current, elapsed int64) *timeline {
	tl.reset()
	tl.at(0).with("1000/1m").do(store.Take, 1, previous, nil)
	tl.at(minute).with("1000/1m").do(store.Take, 1, current, nil)
	return tl.at(minute + elapsed)
}

func counterTimelines(t *testing.T, h Harness) {
	h.story(t, "the estimate includes the cost", counterOnly, rates("10/1m"), func(tl *timeline) {
		tl.buckets(8, 3, 18*second).with("9/1m").take(1).refused()
		tl.take(1).admitted().remaining(0)
	})
	h.story(t, "an estimate at the limit refuses", counterOnly, rates("5/1m"), func(tl *timeline) {
		tl.buckets(8, 3, 45*second).take(1).refused().used(5)
		tl.buckets(4, 3, 45*second).take(1).admitted()
	})
	h.story(t, "buckets follow the epoch", counterOnly, rates("5/1m"), func(tl *timeline) {
		tl.at(1745000099*second-epoch).do(store.Take, 1, 8, nil)
		tl.at(1745000145*second-epoch).passes(3, 4)
	})
	h.story(t, "weights are not floats", counterOnly, rates("15/1m"), func(tl *timeline) {
		tl.buckets(15, 4, 20*second).take(1).admitted().remaining(0)
	})
	h.story(t, "waits", counterOnly, rates("10/1m"), func(tl *timeline) {
		tl.buckets(0, 10, 30*second).take(1).refused().waits(36 * second).resets(36 * second)
		tl.buckets(100, 1, second).with("100/1m").take(1).refused().waits(200)
	})
	h.story(t, "the previous bucket fades", counterOnly, rates("100/1m"), func(tl *timeline) {
		tl.passes(100, 100)
		tl.at(71*second).passes(18, 30)
	})
	h.story(t, "products that doubles cannot tell apart", counterOnly, rates("1000000000000/366d"), func(tl *timeline) {
		// With p = k*size + r, p*(size-1) is a multiple of size, less r.
		const size int64 = algorithms.MaxSize
		start := size - epoch%size
		for _, r := range []int64{-1, 0, 1} {
			previous := 30*size + r
			weighed := previous - 30
			if r < 0 {
				weighed++
			}
			tl.reset()
			tl.at(start).take(previous).admitted()
			tl.at(start + size + 1).take(algorithms.MaxLimit - weighed + 1).refused().used(weighed)
			tl.take(algorithms.MaxLimit - weighed).admitted().remaining(0)
		}
	})
}

func sharedTimelines(t *testing.T, h Harness) {
	h.story(t, "refusals write nothing", bothAlgorithms, rates("100/1m"), func(tl *timeline) {
		tl.passes(100, 150)
		before := h.Dump(tl.T, tl.limits.Zone)
		if passed := tl.at(second).flood(50, 200); passed != 0 {
			tl.Errorf("%d passed", passed)
		}
		if after := h.Dump(tl.T, tl.limits.Zone); after != before || before == "" {
			tl.Errorf("the stored state went from %q to %q", before, after)
		}
	})
	h.story(t, "peeks and refusals store no new key", bothAlgorithms, rates("0/1m"), func(tl *timeline) {
		tl.take(1).refused().waits(algorithms.Never).resets(0)
		tl.with("3/1m").peek().admitted().remaining(3).resets(0)
		if stored := h.Dump(tl.T, tl.limits.Zone); stored != "" {
			tl.Errorf("the store holds %q", stored)
		}
	})
	h.story(t, "a clock that steps back gives no quota", bothAlgorithms, rates("3/1m"), func(tl *timeline) {
		tl.at(70*second).passes(3, 3)
		wait := tl.take(1).summary().Wait
		tl.at(40 * second).take(1).refused().waits(wait + 30*second)
	})
	h.story(t, "a changed limit keeps the count", bothAlgorithms, rates("10/1h"), func(tl *timeline) {
		tl.passes(10, 50)
		tl.with("20/1h").passes(10, 50)
	})
	h.story(t, "window sizes keep their own usage", bothAlgorithms, rates("2/1h"), func(tl *timeline) {
		tl.passes(2, 3)
		tl.with("3/1s").passes(3, 4)
		tl.at(10*minute).with("3/1s").passes(3, 4)
		tl.passes(0, 1)
	})
	h.story(t, "attempts count when refused", bothAlgorithms, rates("2/1m"), func(tl *timeline) {
		tl.passes(2, 2)
		tl.at(second).do(store.Attempt, 1, 1, nil).refused().used(3)
	})
	h.story(t, "keys are apart, whatever their bytes", bothAlgorithms, rates("1/1m"), func(tl *timeline) {
		for _, key := range []string{"", "a\x00b", "\xff\xfe", "}", "{env.HOME}", strings.Repeat("k", 100_000)} {
			tl.of(key).passes(1, 2)
		}
		for _, tl.key = range []store.Key{{}, {0: '{', 1: '}'}, {15: 1}} {
			tl.passes(1, 2)
		}
	})
	h.story(t, "a reset frees one key", bothAlgorithms, rates("1/1m"), func(tl *timeline) {
		tl.passes(1, 2)
		tl.of("other").passes(1, 2)
		tl.reset()
		tl.passes(1, 2)
		tl.of("other").passes(0, 1)
	})
}

func settlingTimelines(t *testing.T, h Harness) {
	h.story(t, "a refund returns to its own entry", logOnly, rates("3/1m"), func(tl *timeline) {
		first := tl.take(1)
		middle := tl.at(10 * second).take(1)
		tl.at(20 * second).take(1)
		middle.settle(-1).remaining(1).resets(40 * second)
		first.settle(-1).remaining(2).resets(minute)
	})
	h.story(t, "a refund follows its bucket", counterOnly, rates("10/1m"), func(tl *timeline) {
		taken := tl.at(59 * second).take(8)
		tl.at(90 * second).take(2).used(6)
		taken.settle(-4).used(4)
	})
	h.story(t, "a refund for what has expired frees nothing", bothAlgorithms, rates("3/1m"), func(tl *timeline) {
		taken := tl.take(2)
		tl.at(2 * minute).take(3)
		taken.settle(-2).used(3)
	})
	h.story(t, "a refund does not cross a reset", bothAlgorithms, rates("3/1m"), func(tl *timeline) {
		taken := tl.take(2)
		tl.reset()
		taken.settle(-2).used(0)
		if stored := h.Dump(tl.T, tl.limits.Zone); stored != "" {
			tl.Errorf("the refund brought back %q", stored)
		}
		tl.take(3)
		taken.settle(-2).used(3)
	})
	h.story(t, "a key that is refunded in full takes no room", bothAlgorithms, rates("10/1s", "5000/1d"), func(tl *timeline) {
		first, second := tl.take(1), tl.at(1).take(2)
		first.settle(-1)
		second.settle(-2).used(0)
		if stored := h.Dump(tl.T, tl.limits.Zone); stored != "" {
			tl.Errorf("the store holds %q", stored)
		}
	})
	h.story(t, "a late cost is charged when it is known", logOnly, rates("100/1m"), func(tl *timeline) {
		taken := tl.take(1)
		tl.at(30 * second)
		taken.settle(149).used(150).remaining(0).resets(minute)
		tl.at(90*second - 1).take(1).refused()
		tl.at(90 * second).take(1).admitted()
	})
	h.story(t, "usage saturates", bothAlgorithms, rates("100/1m"), func(tl *timeline) {
		taken := tl.take(1)
		for i := range int64(3) {
			tl.at(i)
			taken.settle(algorithms.MaxUsage).used(algorithms.MaxUsage)
		}
	})
	h.story(t, "refunded requests do not pile up", logOnly, rates("3/1h"), func(tl *timeline) {
		pending := tl.take(1)
		for i := range int64(300) {
			next := tl.at(i + 1).take(1).admitted()
			pending.settle(-1)
			pending = next
		}
		if stored := h.Dump(tl.T, tl.limits.Zone); len(stored) > 200 {
			tl.Errorf("one live entry takes %d bytes", len(stored))
		}
	})
}

func banTimelines(t *testing.T, h Harness) {
	h.story(t, "a ban outlasts the window and is not prolonged", bothAlgorithms, rates("1/1s"), func(tl *timeline) {
		taken := tl.take(1)
		taken.ban(minute).verdict(true)
		tl.at(30 * second)
		taken.ban(2 * minute).verdict(false)
		attempt := tl.do(store.Attempt, 1, 1, nil).refused().used(0)
		attempt.expect("the ban's end", attempt.BannedUntil, epoch+minute)
		tl.at(minute - 1).take(1).refused()
		tl.at(minute).take(1).admitted()
	})
	h.story(t, "limits without bans disregard one", bothAlgorithms, rates("2/1s"), func(tl *timeline) {
		tl.take(1).ban(minute).verdict(true)
		lenient := tl.with("2/1s")
		lenient.limits.NoBans = true
		taken := lenient.take(1).admitted()
		taken.expect("the ban's end", taken.BannedUntil, 0)
		tl.at(30 * second).take(1).refused()
	})
	h.story(t, "a reset lifts a ban and forestalls a late one", bothAlgorithms, rates("2/1s"), func(tl *timeline) {
		taken := tl.take(1)
		taken.ban(minute).verdict(true)
		tl.reset()
		tl.take(1).admitted()
		taken.ban(minute).verdict(false)
		tl.take(1).admitted()
	})
}
