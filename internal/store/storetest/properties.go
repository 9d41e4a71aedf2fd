package storetest

import (
	"flag"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"pgregory.net/rapid"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// trial applies each operation to a store and to the model, and compares all
// that a client could be told.
type trial struct {
	tl       *timeline
	fatalf   func(format string, args ...any)
	model    *model
	receipts []*receipt
	admitted []admission
}

type receipt struct {
	*outcome
	model   *model // a reset replaces the model
	charges []*charge
	left    int64
}

// admission is a take that passed, and what of it was not given back.
type admission struct {
	time    int64
	receipt *receipt
}

func newTrial(tl *timeline, fatalf func(string, ...any)) *trial {
	tr := &trial{tl: tl, fatalf: fatalf}
	tr.forget()
	return tr
}

func (tr *trial) forget() {
	tr.model = &model{counter: tr.tl.limits.Algorithm == algorithms.Counter, charges: map[int64][]*charge{}}
	tr.admitted = nil
}

func (tr *trial) now() int64 { return max(tr.tl.clock.Load(), tr.model.changed) }

func windowsOf(limits *store.Limits) (windows []modelWindow) {
	for _, w := range limits.Windows {
		windows = append(windows, modelWindow{w.Limit, w.Size})
	}
	return windows
}

// take runs a Take, an Attempt or a late cost.
func (tr *trial) take(plan *timeline, kind store.Kind, cost, amount int64) {
	m, now := tr.model, tr.now()
	banned := m.bannedUntil > now
	ok := kind != store.Settle && !banned
	for _, w := range windowsOf(plan.limits) {
		ok = ok && m.fits(w, cost, now)
	}
	r := &receipt{outcome: plan.do(kind, cost, amount, nil), model: m, left: amount}
	if amount > 0 && (ok || kind == store.Settle || kind == store.Attempt && !banned) {
		for _, w := range windowsOf(plan.limits) {
			r.charges = append(r.charges, m.charge(w, plan.limits.MaxEntries, amount, now, 0))
		}
		m.changed = now
		tr.receipts = append(tr.receipts, r)
	}
	tr.compare(r.outcome, ok)
	if ok && amount > 0 && !m.counter {
		tr.admitted = append(tr.admitted, admission{now, r})
		tr.checkNeverOver(plan.limits, now)
	}
}

// lease asks for a block, and carries over some of an earlier charge if there is one.
func (tr *trial) lease(plan *timeline, least, most int64, terms store.Terms, earlier *receipt) {
	m, now := tr.model, tr.now()
	granted := most
	for _, w := range windowsOf(plan.limits) {
		granted = min(granted, m.remaining(w, now)/4)
	}
	if granted < least || m.bannedUntil > now {
		granted = 0
	}
	op := store.Op{Kind: store.Lease, Key: plan.key, Limits: plan.limits, Cost: least, Amount: most, Terms: terms}
	if earlier != nil {
		op.Receipt = earlier.Receipt()
	}
	r := &receipt{outcome: plan.run(op), model: m, left: granted}
	if r.Granted != granted {
		tr.fatalf("%+v gave %+v; want a lease of %d", op, r.Result, granted)
	}
	if granted > 0 {
		if earlier != nil {
			earlier.giveBack(terms.Carried)
		}
		for _, w := range windowsOf(plan.limits) {
			r.charges = append(r.charges, m.charge(w, plan.limits.MaxEntries, granted, now, terms.Life))
		}
		m.changed = now
		tr.receipts = append(tr.receipts, r)
	}
	tr.compare(r.outcome, granted > 0)
}

func (r *receipt) giveBack(amount int64) {
	r.left -= amount
	for _, c := range r.charges {
		c.amount = max(0, c.amount-amount)
	}
}

// checkNeverOver holds the log to its promise by the requests' own times,
// whatever rounding went on in the store.
func (tr *trial) checkNeverOver(limits *store.Limits, now int64) {
	for _, w := range limits.Windows {
		var total int64
		for _, a := range tr.admitted {
			counted := slices.ContainsFunc(a.receipt.op.Limits.Windows, func(o algorithms.Window) bool { return o.Size == w.Size })
			if counted && a.time > now-w.Size {
				total += a.receipt.left
			}
		}
		if total > w.Limit {
			tr.fatalf("the span of %+v that ends at %d holds %d", w, now, total)
		}
	}
}

func (tr *trial) refund(r *receipt, amount int64) {
	r.giveBack(amount)
	if r.model == tr.model {
		tr.model.changed = tr.now()
	}
	tr.compare(r.settle(-amount), false)
	if r.model == tr.model && tr.model.blank() {
		tr.forget()
	}
}

func (tr *trial) ban(r *receipt, duration int64) {
	m, now := tr.model, tr.now()
	begins := r.model == m && m.bannedUntil <= now
	if begins {
		m.bannedUntil, m.changed = now+duration, now
	}
	tr.compare(r.ban(now+duration-epoch), begins)
}

func (tr *trial) compare(o *outcome, ok bool) {
	m, now, clock := tr.model, tr.now(), tr.tl.clock.Load()
	var bannedUntil int64
	if m.bannedUntil > now {
		bannedUntil = m.bannedUntil
	}
	if o.OK != ok || o.Now != now || o.Clock != clock || o.BannedUntil != bannedUntil {
		tr.fatalf("%+v gave %+v; want OK %t, now %d, banned until %d", o.op, o.Result, ok, now, bannedUntil)
	}
	for i, w := range windowsOf(o.op.Limits) {
		got := o.Status(&o.op, i)
		want := algorithms.Status{Used: got.Used, Remaining: m.remaining(w, now)}
		if want.Remaining < w.limit {
			want.Reset = m.wait(w, want.Remaining+1, now, clock)
		}
		if !ok {
			want.Wait = m.wait(w, o.op.Cost, now, clock)
		}
		if got != want {
			tr.fatalf("%+v on %+v gave %+v from %+v; want %+v", o.op, w, got, o.Result, want)
		}
	}
}

// fixSeed gives the same timelines on every run, unless a seed was asked for.
var fixSeed = sync.OnceFunc(func() {
	if seed := flag.Lookup("rapid.seed"); seed.Value.String() == "0" {
		_ = seed.Value.Set("1")
	}
})

// againstModel runs short random timelines, which rapid shrinks when one fails.
func againstModel(algorithm algorithms.Algorithm) func(*testing.T, Harness) {
	return func(t *testing.T, h Harness) {
		fixSeed()
		base := h.start(t, 1, algorithm)
		rapid.Check(t, func(t *rapid.T) { randomTimeline(t, base.of(freshZone()).at(0)) })
	}
}

func randomTimeline(t *rapid.T, tl *timeline) {
	scale := rapid.SampledFrom([]int64{6, 40, 100_000, algorithms.MaxLimit}).Draw(t, "largest limit")
	sizes := rapid.SliceOfNDistinct(rapid.SampledFrom([]int64{10, 127, 128, 1000, 60_000, 9_000_001, algorithms.MaxSize}), 1, 3, rapid.ID).Draw(t, "sizes")
	maxEntries := rapid.SampledFrom([]int64{10_000, 1, 3, 20}).Draw(t, "max entries")
	plans := make([]*timeline, 2)
	for i := range plans {
		plans[i] = tl.with()
		plans[i].limits.MaxEntries = maxEntries
		for _, size := range sizes[rapid.IntRange(0, i*(len(sizes)-1)).Draw(t, "sizes left out"):] {
			limit := scale - rapid.Int64Range(0, scale).Draw(t, "limit below the largest")
			plans[i].limits.Windows = append(plans[i].limits.Windows, algorithms.Window{Limit: limit, Size: size})
		}
	}

	tr := newTrial(tl, t.Fatalf)
	for range 40 {
		size := rapid.SampledFrom(sizes).Draw(t, "size for the step")
		step := rapid.SampledFrom([]int64{1, 0, size / 10, size / 7, size / 3, size - 1, size, -size / 20}).Draw(t, "step")
		tl.clock.Add(step)
		plan := rapid.SampledFrom(plans).Draw(t, "plan")
		cost := rapid.OneOf(rapid.Just[int64](1), rapid.Int64Range(1, scale/3), rapid.Int64Range(scale/4, scale+1)).Draw(t, "cost")

		switch action := rapid.SampledFrom([]string{
			"take", "take", "take", "take", "take", "refund", "refund", "peek", "attempt", "late cost", "ban", "reset", "lease", "renew", "renew",
		}).Draw(t, "action"); {
		case action == "take":
			tr.take(plan, store.Take, cost, cost)
		case action == "peek":
			tr.take(plan, store.Take, cost, 0)
		case action == "attempt":
			tr.take(plan, store.Attempt, cost, cost)
		case action == "late cost":
			tr.take(plan, store.Settle, 1, cost)
		case action == "lease":
			tr.lease(plan, 1+cost/8, cost, store.Terms{Life: slices.Min(sizes) / 5}, nil)
		case action == "reset":
			tl.reset()
			tr.forget()
		case len(tr.receipts) > 0:
			r := tr.receipts[len(tr.receipts)-1-rapid.IntRange(0, len(tr.receipts)-1).Draw(t, "receipts back")]
			if action == "ban" {
				tr.ban(r, size/2)
			} else if action == "renew" {
				tr.lease(r.tl, 1+cost/8, cost, store.Terms{Life: slices.Min(sizes) / 5, Carried: rapid.Int64Range(0, r.left).Draw(t, "carried")}, r)
			} else if r.left > 0 {
				tr.refund(r, r.left-rapid.Int64Range(0, r.left-1).Draw(t, "kept"))
			}
		}
	}
}

// longLogsAgainstModel grows logs to hundreds of entries, where stores change
// their layout, then widens their amounts, empties them and fills them again.
func longLogsAgainstModel(t *testing.T, h Harness) {
	random := rand.New(rand.NewPCG(1, 2))
	tl := h.start(t, 1, algorithms.Log, "1000000000/1s", "2000000000/40s")
	plans := []*timeline{tl, tl, tl, tl, tl, tl.with("150/1s", "900/40s"), tl.with("700/40s")}
	tr := newTrial(tl, t.Fatalf)
	for _, phase := range []struct{ pause, largestCost int64 }{
		{0, 1}, {500, 3}, {0, 500}, {39 * second, 1}, {minute, 1}, {0, 1_000_000},
	} {
		tl.clock.Add(phase.pause)
		for range 350 {
			tl.clock.Add(random.Int64N(9))
			if n := len(tr.receipts); n > 0 && random.IntN(6) == 0 {
				if r := tr.receipts[n-1-random.IntN(min(n, 1<<random.IntN(10)))]; r.left > 0 {
					tr.refund(r, 1+random.Int64N(r.left))
				}
				continue
			}
			cost := 1 + random.Int64N(phase.largestCost)
			if n := len(tr.receipts); n > 0 && random.IntN(8) == 0 {
				r := tr.receipts[n-1-random.IntN(min(n, 4))]
				tr.lease(r.tl, 1, 2*cost, store.Terms{Life: 5, Carried: random.Int64N(r.left + 1)}, r)
			}
			tr.take(plans[random.IntN(len(plans))], store.Take, cost, cost)
		}
	}
}
