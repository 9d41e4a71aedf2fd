package e2e

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
)

// This file is the traffic of TestTheBooksBalance.

// habit is how a kind of client behaves. Each of its workers sends one request after another.
type habit struct {
	workers int
	pause   time.Duration

	// next gets the run's age in steps of two seconds. Keys that change with it keep being new, and
	// an error in one step cannot cancel out an error in another.
	next func(r *rand.Rand, step int) order
}

func upTo(r *rand.Rand, most time.Duration) time.Duration {
	return time.Duration(r.Int64N(int64(most)))
}

func habits() []habit {
	var typos sync.Map
	return []habit{
		// Honest clients have more logins under way than their limit, and some mistype once.
		{18, 20 * time.Millisecond, func(r *rand.Rand, step int) order {
			o := order{account{"login", fmt.Sprintf("honest-%d-%d", step/2, r.IntN(3))}, http.StatusOK, 0, upTo(r, 300*time.Millisecond)}
			if r.IntN(40) == 0 {
				if _, again := typos.LoadOrStore(o.Key, true); !again {
					o.Status, o.Cost = http.StatusUnauthorized, 1
				}
			}
			return o
		}},
		{3, 100 * time.Millisecond, func(r *rand.Rand, step int) order {
			return order{account{"login", fmt.Sprintf("guesser-%d-%d", step, r.IntN(3))}, http.StatusUnauthorized, 1, upTo(r, 100*time.Millisecond)}
		}},
		// The true cost is below the reservation as often as above it.
		{12, 20 * time.Millisecond, func(r *rand.Rand, step int) order {
			return order{account{"tokens", fmt.Sprintf("model-%d-%d", step, r.IntN(3))}, http.StatusOK, r.Int64N(200), upTo(r, 400*time.Millisecond)}
		}},
		{4, 20 * time.Millisecond, func(r *rand.Rand, step int) order {
			return order{account{"leased", fmt.Sprintf("busy-%d-%d", step/4, r.IntN(2))}, http.StatusOK, 1, 0}
		}},
		{3, 30 * time.Millisecond, func(r *rand.Rand, step int) order {
			return order{account{"monthly", fmt.Sprintf("customer-%d-%d", step, r.IntN(3))}, http.StatusOK, 1, 0}
		}},
	}
}

// customers send requests to random nodes, and keep count of those that the backend has answered.
type customers struct {
	fleet   fleet
	seen    tally
	stopped atomic.Bool
	workers sync.WaitGroup

	mu       sync.Mutex
	statuses map[string]int // by zone and status
	running  []time.Time    // when each request that is under way began
	lockouts map[string]int // the honest keys' refusals that were no mere wait for their other logins
}

func startCustomers(f fleet, seed uint64) *customers {
	c, began, streams := &customers{fleet: f, statuses: map[string]int{}, lockouts: map[string]int{}}, time.Now(), uint64(0)
	for _, h := range habits() {
		for range h.workers {
			streams++
			r := rand.New(rand.NewPCG(seed, streams))
			c.workers.Go(func() {
				for ; !c.stopped.Load(); time.Sleep(h.pause) {
					c.send(f[r.IntN(len(f))], h.next(r, int(time.Since(began)/(2*time.Second))))
				}
			})
		}
	}
	return c
}

func (c *customers) send(n *node, o order) {
	began := time.Now()
	c.mu.Lock()
	c.running = append(c.running, began)
	c.mu.Unlock()

	text, _ := json.Marshal(o) // an order has nothing that could fail
	r := n.get("/"+o.Zone, "X-Key", o.Key, "X-Order", string(text))
	if r.status != o.Status {
		o.Cost = 0
	}
	c.seen.add(o)

	c.mu.Lock()
	defer c.mu.Unlock()
	i := slices.Index(c.running, began)
	c.running = slices.Delete(c.running, i, i+1)
	c.statuses[fmt.Sprint(o.Zone, " ", r.status)]++
	if wait, _ := strconv.Atoi(r.header.Get("Retry-After")); wait > 1 && o.isHonest() {
		c.lockouts[o.Key]++
	}
}

// awaitRunning waits until the requests that are under way now have been answered.
func (c *customers) awaitRunning() {
	now := time.Now()
	c.fleet[0].await("the running requests", func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		return !slices.ContainsFunc(c.running, now.After)
	})
}

func (c *customers) stop() {
	c.stopped.Store(true)
	c.workers.Wait()
}
