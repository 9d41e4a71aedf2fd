package override

import (
	"slices"
	"strings"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// losingFleet is on a Redis of its own, which a test empties or stops.
type losingFleet struct {
	*fleet
	server *testserver.Redis
	losses map[*Table]int
}

func newLosingFleet(t *testing.T) *losingFleet {
	server := testserver.StartRedis(t)
	return &losingFleet{redisFleet(t, server, 0), server, map[*Table]int{}}
}

// node returns one that checks only when the test says so.
func (f *losingFleet) node(skew int64) *Table {
	b := f.join(skew)
	b.source.watching.Store(true)
	b.Start(Hooks{Changed: func() {}, Lost: func(int64) { f.losses[b]++ }})
	return b
}

func (f *losingFleet) ban(b *Table, keys ...int) {
	f.Helper()
	for _, key := range keys {
		must(f.T, b.Ban(24*hour, "", Target{Key: numbered(key)}))
	}
}

func (f *losingFleet) liftFirst(b *Table) {
	f.Helper()
	_, err := b.Lift(Target{Key: numbered(1)})
	must(f.T, err)
}

// check has the nodes ask the store in turn, a millisecond apart.
func (f *losingFleet) check(nodes ...*Table) {
	f.Helper()
	for _, b := range nodes {
		must(f.T, b.Refresh())
		f.clock.Add(1)
	}
}

// bans checks the keys that the nodes refuse, and a new node too.
func (f *losingFleet) bans(want []int, nodes ...*Table) {
	f.Helper()
	for i, b := range append(nodes, f.node(0)) {
		f.check(b)
		var got []int
		for key := range b.All() {
			got = append(got, int(key[0]))
		}
		if slices.Sort(got); !slices.Equal(got, want) {
			f.Errorf("node %d bans %v; want %v", i, got, want)
		}
	}
}

func (f *losingFleet) reported(b *Table, want int) {
	f.Helper()
	if f.losses[b] != want {
		f.Errorf("%d losses were reported; want %d", f.losses[b], want)
	}
}

func TestOnlyACopyThatWasConfirmedWithinAMinuteIsPutBack(t *testing.T) {
	f := newLosingFleet(t)
	for _, skew := range []int64{-hour, hour} {
		for age, want := range map[int64][]int{60_000: {1}, 60_001: nil} {
			f.server.Do("flushall")
			b := f.node(skew)
			f.ban(b, 1)
			f.clock.Add(hour)
			must(t, b.Refresh())
			f.clock.Add(age)
			f.server.Do("flushall")
			f.bans(want, b, b)
			f.reported(b, 1)
		}
	}
}

func TestTheMinuteEndsWhereAnOutageBegins(t *testing.T) {
	f := newLosingFleet(t)
	stale, recent := f.node(0), f.node(0)
	f.ban(stale, 1)
	f.check(recent)
	f.ban(stale, 2)
	f.server.Kill()
	for _, b := range []*Table{recent, stale} {
		f.clock.Add(40_000)
		if b.Refresh() == nil {
			t.Fatal("the store did not fail")
		}
	}
	f.clock.Add(hour)
	f.server.Start()
	for _, b := range []*Table{stale, recent} {
		testserver.Eventually(t, "the store to answer", b.Refresh)
	}
	f.bans([]int{1}, stale, recent)
}

func TestTheNewestCopyWinsWhicheverComesFirst(t *testing.T) {
	f := newLosingFleet(t)
	// 1 and 65 share a page. Where nothing is added, the newest copy is empty.
	for _, added := range [][]int{{2, 65}, nil} {
		for _, first := range []int{0, 1} {
			f.server.Do("flushall")
			nodes := []*Table{f.node(hour), f.node(-hour)}
			f.ban(nodes[0], 1)
			f.liftFirst(nodes[1])
			f.ban(nodes[1], added...)
			f.server.Do("flushall")
			f.check(nodes[first], nodes[1-first])
			f.bans(added, nodes...)
		}
	}
}

func TestAChangeAfterALossOutlastsTheCopyThatIsPutBack(t *testing.T) {
	f := newLosingFleet(t)
	b := f.node(0)
	f.ban(b, 1, 65)
	f.server.Do("flushall")
	must(t, f.node(0).Ban(hour, "newer", Target{Key: numbered(1)}))
	must(t, b.Refresh())
	expect(t, b, numbered(1), `ban 3600000 "newer"`)
	f.bans([]int{1, 65}, b)
}

func TestABanThatIsLiftedAfterItWasPutBackStaysLifted(t *testing.T) {
	f := newLosingFleet(t)
	a, b := f.node(0), f.node(0)
	f.ban(a, 1, 2)
	f.check(a, b)
	f.server.Do("flushall")
	f.liftFirst(a)
	f.bans([]int{2}, b, a)
}

func TestAStoreThatGoesBackToAnOlderStateHasLostItsData(t *testing.T) {
	f := newLosingFleet(t)
	b := f.node(0)
	f.ban(b, 1)
	f.server.Do("save")
	f.liftFirst(b)
	f.ban(b, 2)
	f.server.Kill()
	f.server.Start()
	testserver.Eventually(t, "the store to answer", b.Refresh)
	f.bans([]int{2}, b)
	f.reported(b, 1)
}

func TestLiftingTheLastBanIsNoLoss(t *testing.T) {
	f := newLosingFleet(t)
	a, b := f.node(0), f.node(0)
	for _, lift := range []func(){
		func() { f.liftFirst(a) },
		// A release that knows of no marker deletes the index.
		func() { f.write(a, pageName(1), ""); f.write(a, indexName, "") },
	} {
		f.ban(a, 1)
		f.check(b)
		lift()
		f.bans(nil, b, a)
		f.reported(a, 0)
		f.reported(b, 0)
	}
}

func TestASavedCopyIsPutBackOnlyIntoItsOwnStore(t *testing.T) {
	f := newLosingFleet(t)
	b := f.node(0)
	f.ban(b, 1)
	var saved strings.Builder
	must(t, b.Save(&saved))
	f.server.Do("flushall")
	restart := func(f *losingFleet, want ...int) {
		b := f.node(0)
		must(f.T, b.Load(sectionOf(saved.String())))
		f.bans(want, b)
		f.reported(b, len(want))
	}
	restart(f, 1)
	t.Run("another store", func(t *testing.T) { restart(newLosingFleet(t)) })
}
