package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"strconv"
	"sync"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/admin"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/live"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/override"
)

// attackSuite measures what top --live and banned ranges cost. One process serves with and without, in turn.
func attackSuite(s *session) {
	p, w := caddyCase(s, s.buildCaddy(), handler(0, 1_000_000, "counter", ""))(), newWrk(s)
	watch := func() (stop func()) {
		ctx, cancel := context.WithCancel(context.Background())
		var watching sync.WaitGroup
		watching.Go(func() {
			for ctx.Err() == nil {
				_, err := fetch("http://" + p.admin + admin.LivePath + "?seconds=1&limit=200")
				s.check(err)
			}
		})
		return func() { cancel(); watching.Wait() }
	}
	// The ranges lie around the load's address, so that its lookup goes deep.
	var list admin.RangesRequest
	for i := range override.Max {
		list.Ranges = append(list.Ranges, fmt.Sprintf("127.%d.%d.%d/30", i%100, i/100, 4+4*(i%60)))
	}
	ban := func() (lift func()) {
		post := func(route, lasting string) {
			body, _ := json.Marshal(admin.RangesRequest{Ranges: list.Ranges, For: lasting})
			p.post(s, admin.ZonesPath+"/case0/"+route, string(body))
		}
		post("ban-ranges", "1h")
		return func() { post("unban-ranges", "") }
	}

	usual, distinct := load{connections: 64, keys: 2000}, load{connections: 64, keys: newKeys}
	heading("Under attack", "Case", "Throughput ÷ that without", "Proxy CPU ÷ that without")
	for _, c := range []struct {
		name  string
		load  load
		begin func() func()
	}{{"Watched", usual, watch}, {"10,000 banned ranges", usual, ban}, {"Watched, with a new key and path each time", distinct, watch}} {
		w.run(c.name, p.address, c.load, time.Second) // warms it up
		var perSecond, cpu [2]series
		interleave(2, func(with int) {
			if with == 1 {
				defer c.begin()()
			}
			before := cpuTime(p.PID())
			r := w.run(c.name, p.address, c.load, *roundTime)
			perSecond[with], cpu[with] = append(perSecond[with], r.perSecond), append(cpu[with], microsEach(cpuTime(p.PID())-before, r.requests))
		})
		row(c.name, perSecond[1].over(perSecond[0]).spread(2), cpu[1].over(cpu[0]).spread(2))
	}
	sampleMemory()
}

func sampleMemory() {
	before, _ := heap()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() { _, _ = live.Take(ctx, "", time.Hour, 1) }()
	for !live.IsWatched() {
		time.Sleep(time.Millisecond)
	}
	heading("A live sample", "Distinct paths, agents and addresses", "KiB")
	for i := 1; i <= 1_000_000; i++ {
		r := &live.Request{Client: netip.AddrFrom4([4]byte{10, byte(i >> 16), byte(i >> 8), byte(i)}), Path: fmt.Sprintf("/%-999d", i), Agent: fmt.Sprintf("%-999d", i)}
		live.Arrived(r)
		live.Decided(r, new(key.OfRange(netip.PrefixFrom(r.Client, 32))), false)
		if i == 10_000 || i == 1_000_000 {
			after, _ := heap()
			row(strconv.Itoa(i), fmt.Sprint((after-before)>>10))
		}
	}
}
