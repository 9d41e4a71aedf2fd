package limiter

import (
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Verdict is a zone's answer.
type Verdict uint8

// The last two are the verdicts of on_error allow and on_error deny.
const (
	Allowed Verdict = iota
	Refused
	Unchecked
	Unavailable
)

// Ticket is one request's decision in one zone, and its claim on the charge.
// It must not be copied once in use.
type Ticket struct {
	// Statuses has one element for each window, unless no store decided. In a
	// refusal, the windows that refuse are those with a Wait.
	Statuses []algorithms.Status

	// BanLeft is how many milliseconds of the key's ban are left.
	BanLeft int64

	Verdict Verdict

	// BanBegan is whether this request began the ban.
	BanBegan bool

	// Crowded is whether it was refused only because other requests' charges
	// are still open.
	Crowded bool

	// cause is the window that refused, or the one that came closest.
	cause int8

	shared bool // the shared store took the charge, not this node's memory
	closed bool

	limiter *Limiter
	gate    *gate // set while the charge holds others back
	charged int64
	op      store.Op
	result  store.Result

	// Most zones have one window, and then a ticket allocates nothing.
	oneStatus  [1]algorithms.Status
	oneReading [1]store.Reading
}

func (t *Ticket) begin(l *Limiter, r Request) {
	*t = Ticket{limiter: l, op: store.Op{Key: r.Key, Limits: r.Limits, Cost: max(r.Cost, 1), Amount: r.Cost}}
	if l.Count == CountAttempts {
		t.op.Kind = store.Attempt
	}
	t.Statuses, t.result.Readings = t.oneStatus[:0], t.oneReading[:0]
}

// Limits returns the limits that the request was held to.
func (t *Ticket) Limits() *store.Limits { return t.op.Limits }

// Cost returns the cost that the request was taken with.
func (t *Ticket) Cost() int64 { return t.op.Amount }

// Banned reports whether the key is banned.
func (t *Ticket) Banned() bool { return t.BanLeft > 0 }

// Cause returns the index of the window that a refusal is owed to: the one with
// the longest wait, ban aside. Otherwise it is the one with the least remaining.
func (t *Ticket) Cause() int { return int(t.cause) }

// Wait returns the milliseconds until a refused request would pass, or
// algorithms.Never.
func (t *Ticket) Wait() int64 { return t.Statuses[t.cause].Wait }

// judge turns the result of a take into the verdict.
func (t *Ticket) judge() {
	t.Verdict, t.charged = Refused, 0
	if t.result.OK {
		t.Verdict, t.charged = Allowed, t.op.Amount
	}
	t.interpret(&t.result)
}

func (t *Ticket) interpret(result *store.Result) {
	t.Statuses, t.cause = t.Statuses[:0], 0
	for i := range result.Readings {
		s := result.Status(&t.op, i)
		t.Statuses = append(t.Statuses, s)
		if Tighter(s, t.Statuses[t.cause]) {
			t.cause = int8(i)
		}
	}
	t.showBan(result.BannedUntil, result.Clock)
}

// Tighter reports whether a holds a client back more than b does.
func Tighter(a, b algorithms.Status) bool {
	switch {
	case a.Wait != b.Wait:
		return a.Wait > b.Wait
	case a.Remaining != b.Remaining:
		return a.Remaining < b.Remaining
	}
	return a.Reset > b.Reset
}

// showBan makes every window show nothing remaining until the ban ends.
func (t *Ticket) showBan(until, clock int64) {
	if t.BanLeft = 0; until == 0 {
		return
	}
	t.BanLeft = until - clock
	for i := range t.Statuses {
		s := &t.Statuses[i]
		if s.Remaining > 0 {
			s.Remaining, s.Reset = 0, 0
		}
		s.Reset, s.Wait = max(s.Reset, t.BanLeft), max(s.Wait, t.BanLeft)
	}
}

// ban bans the key for the zone's duration, or until the cost fits if that is
// later. If the store fails, the refusal stands without a ban.
func (t *Ticket) ban() {
	if t.Wait() == algorithms.Never {
		return
	}
	op := t.op
	op.Kind, op.Receipt = store.Ban, t.result.Receipt()
	op.Amount = max(t.result.Now+t.limiter.Ban, t.result.Clock+t.Wait())
	var result store.Result
	if t.limiter.change(t.shared, &op, &result) == nil {
		t.BanBegan = result.OK
		t.showBan(result.BannedUntil, t.result.Clock)
	}
}

// Open reports whether the request's charge can still be corrected.
func (t *Ticket) Open() bool { return t.Verdict == Allowed && !t.closed }

// Settle corrects the charge to the request's true cost, closes the ticket, and
// brings its statuses up to date. If the store fails, the charge stays as it was.
func (t *Ticket) Settle(cost int64) {
	if t.Open() && cost != t.charged {
		t.correct(cost - t.charged)
	}
	t.Close()
}

// SettleMatch is Settle for a request whose status the zone counts. It begins a
// ban if that leaves the key at its limit.
func (t *Ticket) SettleMatch(cost int64) {
	open := t.Open()
	t.Settle(cost)
	if !open || t.limiter.Ban == 0 {
		return
	}
	if t.limiter.settledAtLimit(t) {
		t.ban()
	}
	if t.shared && t.Banned() {
		t.limiter.remember(t, t.limiter.state.refusals.memo(t.op.Key, t.limiter.state.clock()), false)
	}
}

// correct changes the charge by amount, in the store that took it, and reads
// the key again.
func (t *Ticket) correct(amount int64) (ok bool) {
	op := t.op
	op.Kind, op.Amount, op.Receipt = store.Settle, amount, t.result.Receipt()
	if amount == 0 {
		op.Kind = store.Take
	}
	if t.limiter.change(t.shared, &op, &t.result) != nil {
		return false
	}
	t.interpret(&t.result)
	return true
}

func (t *Ticket) wouldFitWithout(held int64) bool {
	for i, s := range t.Statuses {
		if max(0, s.Used-held)+t.op.Cost > t.op.Limits.Windows[i].Limit {
			return false
		}
	}
	return true
}

// Close lets the charge stand. It does nothing to a closed ticket.
func (t *Ticket) Close() {
	t.closed = true
	if t.gate != nil {
		t.limiter.state.gates.release(t.gate, t.charged)
		t.gate = nil
	}
}
