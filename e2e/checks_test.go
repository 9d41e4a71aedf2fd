package e2e

import (
	"syscall"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// The harness's checks must fail when they have nothing to look at.
func TestTheHarnessTakesNothingMissingForSuccess(t *testing.T) {
	t.Parallel()
	running := startCaddy(t, zoneAt("memory", "1/1h"))
	nowhere := testserver.Address(testserver.Port(t))
	for want, check := range map[string]func(n *node){
		"scraping":                              func(n *node) { n.adminAddress = nowhere; n.expectNoTrouble() },
		"no series of fallback_decisions_total": (*node).expectNoTrouble,
		"no series store_up":                    func(n *node) { n.metric(`store_up{zone="memory"}`) },
	} {
		contains(t, testserver.Failures(t, func(t testing.TB) {
			n := *running
			n.t = t
			check(&n)
		}), want)
	}
}

func TestTheHarnessNoticesANodeThatDied(t *testing.T) {
	t.Parallel()
	contains(t, testserver.Failures(t, func(t testing.TB) {
		if err := syscall.Kill(startCaddy(t, "respond ok").PID(), syscall.SIGKILL); err != nil {
			t.Fatal(err)
		}
	}), "did not stop cleanly")
}
