package shared_test

import (
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/redis"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

func usageOf(t *testing.T, s *shared.Store, key int) (used int64) {
	t.Helper()
	testserver.Eventually(t, "the store to answer", func() error {
		peek, result := takeOf(key), new(store.Result)
		peek.Amount = 0
		err := s.Do(peek, result)
		if err == nil {
			used = result.Readings[0].Current
		}
		return err
	})
	return used
}

func TestEachCallOfABatchWhoseReplyIsLostLearnsIfItRan(t *testing.T) {
	t.Parallel()
	overRedis := func(sharded bool) func(*testing.T) (*shared.Store, *testserver.Relay) {
		return func(t *testing.T) (*shared.Store, *testserver.Relay) {
			relay := testserver.StartRelay(t, testserver.StartRedis(t).Address)
			return closing(t, redis.New(redis.Options{Addresses: []string{relay.Address}, Prefix: "srl", Timeout: time.Minute, Sharded: sharded})), relay
		}
	}
	for name, open := range map[string]func(*testing.T) (*shared.Store, *testserver.Relay){
		"redis": overRedis(false), "sharded redis": overRedis(true),
		"postgres": func(t *testing.T) (*shared.Store, *testserver.Relay) {
			relay := testserver.StartRelay(t, testserver.StartPostgres(t).Address)
			return openPostgres(t, testserver.PostgresURL("postgres", relay.Address), "limits", time.Minute), relay
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, relay := open(t)
			usageOf(t, s, 0)
			var charged [3]atomic.Int64
			var ranUnanswered atomic.Int64
			for round := 0; round < 8 || ranUnanswered.Load() == 0 && round < 16; round++ {
				relay.CutReplyTo("z:log:", 1+round%2) // PostgreSQL's first request only reads
				inParallel(12, func(i int) {
					op := takeOf(i % len(charged))
					err := s.Do(op, new(store.Result))
					if err != nil && hasRun(t, s, op, err) {
						ranUnanswered.Add(1)
					} else if err != nil {
						return
					}
					charged[i%len(charged)].Add(1)
				})
			}
			relay.CutReplyTo("", 0)
			for key := range charged {
				if stored := usageOf(t, s, key); stored != charged[key].Load() {
					t.Errorf("key %d has %d, and %d calls were said to have run", key, stored, charged[key].Load())
				}
			}
			if ranUnanswered.Load() == 0 {
				t.Error("no reply was lost")
			}
		})
	}
}

func TestAScriptThatIsSaidNotToHaveRunNeverDoes(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t)
	relay := testserver.StartRelay(t, server.Address)
	slow := redis.New(redis.Options{Addresses: []string{relay.Address}, Prefix: "srl", Timeout: 500 * time.Millisecond})
	direct := openRedis(t, server.Address, time.Minute)
	usageOf(t, slow, 1)

	release := relay.HoldBack("z:log:")
	op := takeOf(1)
	if err := slow.Do(op, new(store.Result)); err == nil || hasRun(t, direct, op, err) {
		t.Fatalf("the call is said to have run: %v", err)
	}
	slow.Close()
	slow.Wait()

	before := server.ScriptCalls()
	release()
	testserver.Eventually(t, "the script to arrive", func() error {
		if server.ScriptCalls() == before {
			return errors.New("it has not")
		}
		return nil
	})
	if got := usageOf(t, direct, 1); got != 0 {
		t.Errorf("the key has used %d", got)
	}
}
