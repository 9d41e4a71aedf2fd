package backend

import (
	"errors"
	"strings"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
)

func TestAJournalThatWouldBeMisreadIsRefused(t *testing.T) {
	const key, timezone, time = `"key":"79af6acdfb1450f856771fdf26ae6a2f",`, `"timezone":"Asia/Tokyo",`, `"time":1744934400000,`
	const whole = `{"version":1,"limits":[{"rates":"100/calendar-month",` + timezone + `"max_entries":10000}],` +
		`"changes":[{` + key + `"limits":0,"kind":2,"local":true,` + time + `"amount":3}]}` + "\n"
	load := func(text string) error {
		_, err := new(Remote).Load(strings.NewReader(text), "api", algorithms.Log)
		return err
	}
	if err := load(whole); err != nil {
		t.Fatal(err)
	}
	without := func(part string) string { return strings.Replace(whole, part, "", 1) }
	for _, text := range []string{without(key), without(timezone), without(time), whole + whole} {
		if err := load(text); !errors.Is(err, errDamagedJournal) {
			t.Errorf("got %v for %s", err, text)
		}
	}
}
