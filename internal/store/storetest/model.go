package storetest

import (
	"math"
	"math/big"
	"slices"
	"sort"
)

// model is one key, done the naive way: it keeps every charge for good, adds
// them up with big numbers, and finds waits by trying times. It shares no code
// with the stores or with package algorithms.
type model struct {
	counter     bool
	charges     map[int64][]*charge // by window size
	changed     int64
	bannedUntil int64
}

type charge struct{ time, amount int64 }

type modelWindow struct{ limit, size int64 }

const saturation = 2_000_000_000_000

// sum adds the charges from one time up to another. A model has one goroutine, and the
// race detector would make this loop most of the suite's work.
//
//go:norace
func (m *model) sum(size, from, to int64) (total int64) {
	for _, c := range m.charges[size] {
		if from <= c.time && c.time < to {
			total += c.amount
		}
	}
	return total
}

// usage is exact: a fraction for the counter.
func (m *model) usage(size, now int64) *big.Rat {
	if !m.counter {
		return big.NewRat(m.sum(size, now-size+1, math.MaxInt64), 1)
	}
	start := now / size * size
	previous, current := m.sum(size, start-size, start), m.sum(size, start, start+size)
	usage := big.NewRat(size-now%size, size)
	return usage.Add(usage.Mul(usage, big.NewRat(previous, 1)), big.NewRat(current, 1))
}

// blank reports whether the last change left nothing to remember.
func (m *model) blank() bool {
	for size := range m.charges {
		if m.usage(size, m.changed).Sign() > 0 {
			return false
		}
	}
	return m.bannedUntil <= m.changed
}

func (m *model) fits(w modelWindow, cost, now int64) bool {
	return m.usage(w.size, now).Cmp(big.NewRat(w.limit-cost, 1)) <= 0
}

// remaining is the largest cost that fits.
func (m *model) remaining(w modelWindow, now int64) int64 {
	room := new(big.Rat).Sub(big.NewRat(w.limit, 1), m.usage(w.size, now))
	return max(0, new(big.Int).Div(room.Num(), room.Denom()).Int64())
}

// wait is the time from clock until the first moment at which cost fits.
func (m *model) wait(w modelWindow, cost, now, clock int64) int64 {
	switch {
	case cost > w.limit:
		return math.MaxInt64
	case m.fits(w, cost, now):
		return 0
	}
	return now - clock + int64(sort.Search(int(2*w.size), func(later int) bool { return m.fits(w, cost, now+int64(later)) }))
}

// charge returns the entry or bucket that took the amount, which may be spent for life.
func (m *model) charge(w modelWindow, maxEntries, amount, now, life int64) *charge {
	live := slices.DeleteFunc(slices.Clone(m.charges[w.size]), func(c *charge) bool {
		return c.amount == 0 || c.time <= now-w.size
	})
	time := now + life
	if m.counter {
		time = now / w.size * w.size
	} else {
		if w.limit > maxEntries || int64(len(live)) >= maxEntries {
			step := int64(math.Ceil(float64(w.size) / float64(maxEntries)))
			time = min(time+(step-time%step)%step, now+w.size)
		}
		for _, c := range live {
			time = max(time, c.time)
		}
	}
	room := int64(saturation)
	for _, c := range live {
		room -= c.amount
	}

	i := slices.IndexFunc(m.charges[w.size], func(c *charge) bool { return c.time == time })
	if i < 0 {
		i = len(m.charges[w.size])
		m.charges[w.size] = append(m.charges[w.size], &charge{time: time})
	}
	m.charges[w.size][i].amount += min(amount, room)
	return m.charges[w.size][i]
}
