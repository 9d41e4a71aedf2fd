package redis

import (
	"strconv"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

func TestWhileASlotMoves(t *testing.T) {
	t.Parallel()
	nodes := testserver.StartCluster(t, 0)
	beginMove := func(key store.Key) (from, to *testserver.Redis) {
		owner := int(slotOf(key)) * len(nodes) / slotCount
		from, to = nodes[owner], nodes[(owner+1)%len(nodes)]
		slot := strconv.Itoa(int(slotOf(key)))
		to.Do("cluster", "setslot", slot, "importing", from.Do("cluster", "myid"))
		from.Do("cluster", "setslot", slot, "migrating", to.Do("cluster", "myid"))
		return from, to
	}

	t.Run("a call is counted without its tracking, and its operation is left alone", func(t *testing.T) {
		call := tracked(take(algorithms.Log, 1, 5, hour), 1)
		_, to := beginMove(call.Op.Key)
		f := &fixture{t: t, server: to, now: epoch}
		f.open(Options{}, "")
		call.Redirected = true
		if got := f.run(call); got != "a" || !call.Result.Untracked || call.Op.Tracking == nil {
			t.Errorf("got %s, with %+v", got, call)
		}
	})

	t.Run("a ban with terms is left for later", func(t *testing.T) {
		call := take(algorithms.Log, 3, 5, hour)
		f := &fixture{t: t, server: nodes[int(slotOf(call.Op.Key))*len(nodes)/slotCount], now: epoch}
		f.open(Options{Cluster: true}, "")
		f.run(call)
		beginMove(call.Op.Key)
		ban := take(algorithms.Log, 3, 5, hour)
		ban.Op.Kind, ban.Op.Amount, ban.Op.Receipt = store.Ban, epoch+minute, call.Result.Receipt()
		ban.Op.BanTerms = &store.BanTerms{RepeatEnds: []int64{epoch + hour}}
		if got := f.run(ban); got != "f" || !shared.NeverRan(ban.Err) {
			t.Errorf("got %s, with %+v", got, ban)
		}
	})

	// The race detector is the judge. It takes any write to a socket for
	// synchronisation, so the store is closed and probes nothing.
	t.Run("calls can time out before the server turns them down", func(t *testing.T) {
		s := New(Options{Addresses: []string{nodes[0].Address}, Cluster: true, Prefix: "srl", Timeout: time.Second})
		op := take(algorithms.Log, 2, 1000, hour).Op
		var charge store.Result
		for range 2 { // the first finds the key's master, and the second connects to it
			testserver.Eventually(t, "a decision", func() error { return s.Do(&op, &charge) })
		}
		from, _ := beginMove(op.Key)

		op.Kind, op.Amount, op.Receipt, op.Tracking = store.Settle, -1, charge.Receipt(), &store.Tracking{InFlight: store.InFlight{ID: 1}, Life: minute}
		from.Freeze()
		var refunds []func(*store.Result) error
		for range 100 {
			refunds = append(refunds, s.Beside(op.Key, &op))
		}
		s.Close()
		for _, end := range refunds {
			if end(new(store.Result)) == nil {
				t.Error("a frozen server answered")
			}
		}
		from.Thaw()
		s.Wait()
	})
}
