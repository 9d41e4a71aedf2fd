// Command caddy is Caddy with sliding_ratelimit and a baseline to compare it with.
package main

import (
	"net/http"
	"strconv"
	"time"

	"github.com/caddyserver/caddy/v2"
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	_ "github.com/caddyserver/caddy/v2/modules/standard"
	"github.com/redis/go-redis/v9"

	_ "github.com/caddyslidingratelimit/caddy-sliding-ratelimit"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/bench/textbook"
)

func main() {
	caddy.RegisterModule(new(baseline))
	caddycmd.Main()
}

// baseline writes the five default headers. Given a Redis address, it first
// limits each X-Key to 1,000 a minute in the textbook way.
type baseline struct {
	Redis string `json:"redis"`

	client *redis.Client
}

func (*baseline) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.baseline", New: func() caddy.Module { return new(baseline) }}
}

func (b *baseline) Provision(ctx caddy.Context) error {
	if b.Redis == "" {
		return nil
	}
	b.client = redis.NewClient(&redis.Options{Addr: b.Redis, PoolSize: 64})
	return b.client.Ping(ctx).Err()
}

func (b *baseline) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	remaining := "900"
	if b.client != nil {
		left, err := textbook.Redis(r.Context(), b.client, "textbook:"+r.Header.Get("X-Key"), 1000, 60_000, time.Now().UnixMilli())
		if err != nil {
			return err
		}
		if left < 0 {
			w.WriteHeader(http.StatusTooManyRequests)
			return nil
		}
		remaining = strconv.FormatInt(left, 10)
	}
	h := w.Header()
	h.Set("Ratelimit-Policy", `"bench";q=1000;w=60`)
	h.Set("Ratelimit", `"bench";r=`+remaining+";t=30")
	h.Set("Ratelimit-Limit", "1000")
	h.Set("Ratelimit-Remaining", remaining)
	h.Set("Ratelimit-Reset", "30")
	return next.ServeHTTP(w, r)
}
