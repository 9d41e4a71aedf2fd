package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/admin"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/zone"
)

// zone returns the named zone of the config that is serving.
func (f *fixture) zone(name string) *zone.Zone {
	f.Helper()
	running, err := caddy.ActiveContext().AppIfConfigured("sliding_ratelimit")
	if err != nil {
		f.Fatal(err)
	}
	z := running.(admin.Zones).Zone(name)
	if z == nil {
		f.Fatalf("there is no zone %s", name)
	}
	return z
}

func (f *fixture) awaitWaiters(zone string, want int) {
	f.Helper()
	testserver.Eventually(f, fmt.Sprint(want, " waiters"), func() error {
		if got := f.zone(zone).Limiter.Waiting(); got != want {
			return fmt.Errorf("there are %d", got)
		}
		return nil
	})
}

// inspect reads what the store holds of the usual client.
func (f *fixture) inspect(zone string) decision.Decision {
	f.Helper()
	z := f.zone(zone)
	k, mistake := z.Key.FromAddress("192.0.2.1")
	d, err := z.Limiter.Inspect(k.Digest, z.Limits())
	if err := errors.Join(mistake, err); err != nil {
		f.Fatal(err)
	}
	return d
}

// used returns that client's usage of the zone's longest window.
func (f *fixture) used(zone string) int64 {
	d := f.inspect(zone)
	return d.Status(d.Rates() - 1).Used
}

// standing checks it, as "used" or "used, banned for d".
func (f *fixture) standing(zone, want string) {
	f.Helper()
	got := fmt.Sprint(f.used(zone))
	if d := f.inspect(zone); d.Banned() {
		got += fmt.Sprint(", banned for ", time.Duration(d.BanLeft)*time.Millisecond)
	}
	equal(f, "the standing in "+zone, got, want)
}

// admin returns the reply of a zone's route. With a body, it posts.
func (f *fixture) admin(route, body string) string {
	f.Helper()
	module, err := caddy.GetModule("admin.api.sliding_ratelimit")
	if err != nil {
		f.Fatal(err)
	}
	api := module.New().(caddy.AdminRouter).Routes()[0].Handler
	method, reply := map[bool]string{true: http.MethodGet, false: http.MethodPost}[body == ""], httptest.NewRecorder()
	if err := api.ServeHTTP(reply, httptest.NewRequest(method, admin.ZonesPath+"/"+route, strings.NewReader(body))); err != nil {
		f.Fatalf("%s %s: %v", route, body, err)
	}
	return strings.TrimSpace(reply.Body.String())
}

// operate acts on the usual client.
func (f *fixture) operate(route, fields string) string {
	f.Helper()
	return f.admin(route, strings.TrimSuffix(`{"ip": "192.0.2.1", `+fields, ", ")+"}")
}

// warnings returns the module's messages at that level, each after its zone.
func (f *fixture) warnings() (messages []string) {
	f.Helper()
	for line := range strings.Lines(f.LogText()) {
		var entry struct{ Level, Logger, Msg, Zone string }
		if json.Unmarshal([]byte(line), &entry) == nil && entry.Level == "warn" && strings.Contains(entry.Logger, "sliding_ratelimit") {
			messages = append(messages, entry.Zone+": "+entry.Msg)
		}
	}
	return messages
}

// warns checks that there is one warning, of the zone z, with all the texts. With no texts, there must be none.
func (f *fixture) warns(texts ...string) {
	f.Helper()
	got := f.warnings()
	if len(got) != min(len(texts), 1) {
		f.Fatalf("the warnings are %q; want %q", got, texts)
	}
	for _, text := range texts {
		if !strings.HasPrefix(got[0], "z: ") || !strings.Contains(got[0], text) {
			f.Errorf("the warning is %q; want one of z with %q", got[0], text)
		}
	}
}
