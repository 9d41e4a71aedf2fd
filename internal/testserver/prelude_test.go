package testserver

import (
	"context"
	"errors"
	"syscall"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"
)

var setBriefly = goredis.NewScript(`return redis.call('SET', KEYS[1], 'v', 'PX', 1)`)

func clientOf(t *testing.T, address string) *goredis.Client {
	client := goredis.NewClient(&goredis.Options{Addr: address, Protocol: 2, DisableIdentity: true, MaxRetries: -1, ContextTimeoutEnabled: true})
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func TestScriptsKeepTheirKeysBySourceAndByHash(t *testing.T) {
	server := StartRedis(t)
	client := clientOf(t, server.KeepingKeys())
	err := errors.Join(setBriefly.Eval(t.Context(), client, []string{"source"}).Err(), setBriefly.EvalSha(t.Context(), client, []string{"hash"}).Err())
	if err != nil {
		t.Fatal(err)
	}
	for _, key := range []string{"source", "hash"} {
		if left := server.Client.PTTL(t.Context(), key).Val(); left < 59*time.Minute {
			t.Errorf("the key set by %s lives for %s; want an hour", key, left)
		}
	}
}

func TestTheAddressThatKeepsKeysFailsWithItsServer(t *testing.T) {
	server := StartRedis(t)
	address := server.KeepingKeys()
	client := clientOf(t, address)
	if err := setBriefly.Run(t.Context(), client, []string{"k"}).Err(); err != nil {
		t.Fatal(err)
	}

	server.Freeze()
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if err := client.Ping(ctx).Err(); err == nil {
		t.Error("a frozen server answered")
	}

	server.Kill()
	if err := Listening(address)(); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("connecting to a dead server: got %v; want a refusal", err)
	}

	server.Start()
	if err := setBriefly.EvalSha(t.Context(), client, []string{"k"}).Err(); !goredis.HasErrorPrefix(err, "NOSCRIPT") {
		t.Errorf("after a restart: got %v; want NOSCRIPT", err)
	}
}
