package integration

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testcaddy"
)

func TestLateCostsArePendingCharges(t *testing.T) {
	tokens := func(rates string, options ...string) string {
		return zoneOf("tokens", rates, append(options, "cost 1000", "cost_header X-Cost")...)
	}
	cases := bothAlgorithms(map[string]func(*fixture, string){
		"reservations bring no ban": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.Load(tokens("3000/1d", algorithm, "ban 5s") + b.proxy)
			finish := b.hold(3, "/?hold&cost=1")
			f.Expect("429", "/?cost=1").Has("Retry-After", "1", "RateLimit", `"tokens";r=0;t=1`)
			equal(f, "the slow requests", finish(), map[int]int{200: 3})
			f.Expect("200", "/?cost=1")
			f.standing("tokens", "4")
			equal(f, "lines", f.Logged("key refused")+f.Logged("key banned"), 0)
		},
		"nor a long wait in a zone without bans": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.Load(tokens("1000/1d", algorithm) + b.proxy)
			finish := b.hold(1, "/?hold")
			f.Expect("429", "/").Has("Retry-After", "1")
			finish()
			if wait := f.Expect("429", "/").Header().Get("Retry-After"); len(wait) < len("86400") {
				f.Errorf("once the charge stands, the wait is %s", wait)
			}
		},
		"nor a ban where attempts count": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.Load(tokens("3000/1d", algorithm, "ban 5s", "count attempts") + b.proxy)
			finish := b.hold(3, "/?hold&cost=1")
			f.Expect("429*5", "/").Has("Retry-After", "1")
			finish()
			f.standing("tokens", "3")
			f.Expect("200 429", "/?cost=2500")
			equal(f, "bans", f.Metric("bans_total"), 1)
			equal(f, "used, with the attempt that was over", f.used("tokens"), 3503)
		},
		"they stay pending over a reload": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.Load(tokens("2000/1d", algorithm) + b.proxy)
			finish := b.hold(2, "/?hold&cost=1")
			f.Load(tokens("2500/1d", algorithm, "ban 5s") + b.proxy)
			f.Expect("429", "/").Has("Retry-After", "1")
			finish()
			f.standing("tokens", "2")
		},
		"an observed request would be refused, and not banned": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.Load(tokens("1000/1d", algorithm, "ban 5s", "mode observe") + b.proxy)
			finish := b.hold(1, "/?hold&cost=1")
			f.Expect("200", "/")
			finish()
			f.standing("tokens", "1")
			equal(f, "would_refuse", f.Metric("decisions_total", "would_refuse"), 1)
		},
	})
	cases["a window that only pending charges fill does not lengthen a ban"] = func(f *fixture) {
		b := f.slowBackend()
		f.Load(tokens("1500/10s 3000/1d", "ban 5s") + b.proxy)
		finish := b.hold(1, "/?hold&cost=1")
		f.At(10 * time.Second)
		f.Expect("200", "/?cost=1500")
		f.Expect("429", "/").Has("Retry-After", "10")
		finish()
		f.standing("tokens", "1501, banned for 10s")
	}
	cases["nor do pending charges in the window that is over"] = func(f *fixture) {
		b := f.slowBackend()
		f.Load(tokens("4000/1m", "ban 5s") + b.proxy)
		f.Expect("200", "/?cost=1000")
		f.At(10 * time.Second)
		f.Expect("200", "/?cost=500")
		f.At(20 * time.Second)
		finish := b.hold(1, "/?hold&cost=0")
		f.Expect("200", "/?cost=2000")
		f.Expect("429", "/")
		finish()
		f.standing("tokens", "3500, banned for 40s")
	}
	everyStore(t, cases)
}

func TestWaitingForPendingCharges(t *testing.T) {
	everyStore(t, bothAlgorithms(map[string]func(*fixture, string){
		"a failure among slow successes starts no ban": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.Load(zoneOf("z", "5/1m", algorithm, "count status 404", "ban 1h") + b.proxy)
			finish := b.hold(4, "/?hold")
			f.Expect("404", "/?status=404")
			finish()
			f.standing("z", "1")
		},
		"waiters are admitted in the order of their arrival": func(f *fixture, algorithm string) {
			const waiters, newcomers = 5, 20
			b := f.slowBackend()
			f.Load(zoneOf("z", "1/1m", algorithm, "count status 404") + b.proxy)
			requests := []func() map[int]int{f.parallel(1, "/?hold")}
			running := b.next()
			for i := range waiters {
				requests = append(requests, f.parallel(1, fmt.Sprint("/?hold=", i)))
				f.awaitWaiters("z", i+1)
			}
			for i := range waiters {
				// These arrive just as the room comes free.
				requests = append(requests, f.parallel(newcomers, "/?hold=newcomer"))
				running.release()
				running = b.next()
				equal(f, "the next at the backend", running.id, fmt.Sprint(i))
			}
			for range waiters * newcomers {
				running.release()
				running = b.next()
			}
			running.release()
			for _, wait := range requests {
				equal(f, "refusals", wait()[429], 0)
			}
		},
		"a waiter that hangs up is charged nothing": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.Load(zoneOf("z", "1/1m", algorithm, "count status 404") + b.proxy)
			finish := b.hold(1, "/?hold")
			ctx, hangUp := context.WithCancel(f.Context())
			gone := make(chan testcaddy.Answer)
			go func() { gone <- f.Serve(testcaddy.NewRequest("/").WithContext(ctx)) }()
			f.awaitWaiters("z", 1)
			hangUp()
			<-gone
			finish()
			f.standing("z", "0")
		},
		"waiters from before a reload keep their places": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			site := zoneOf("z", "1/1m", algorithm, "count status 404") + b.proxy
			f.Load(site)
			finish := b.hold(1, "/?hold")
			early := f.parallel(1, "/?status=404")
			f.awaitWaiters("z", 1)
			f.Load(site + "header X-Reloaded yes")
			late := f.parallel(1, "/")
			f.awaitWaiters("z", 2)
			finish()
			equal(f, "the two", fmt.Sprint(early(), late()), "map[404:1] map[429:1]")
		},
	}))
}
