package shared

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// queueOf reads calls as "a3": a take of zone a that is due at 3 s. A capital
// letter is a refund, and "?" a probe.
func queueOf(words string) *queue {
	q := new(queue)
	for _, c := range callsOf(words) {
		q.add(c)
	}
	return q
}

func callsOf(words string) (calls []*Call) {
	for word := range strings.FieldsSeq(words) {
		zone := strings.ToLower(word[:1])
		c := &Call{Op: store.Op{Limits: &store.Limits{Zone: zone}}, Probe: zone == "?", deadline: time.Duration(word[1]-'0') * time.Second}
		if zone != word[:1] {
			c.Op.Kind = store.Settle
		}
		calls = append(calls, c)
	}
	return calls
}

func wordsOf(calls []*Call) string {
	var words []string
	for _, c := range calls {
		zone := c.Op.Limits.Zone
		if !c.isDecision() {
			zone = strings.ToUpper(zone)
		}
		words = append(words, fmt.Sprint(zone, c.deadline.Seconds()))
	}
	return strings.Join(words, " ")
}

func TestSharingABatch(t *testing.T) {
	for name, c := range map[string]struct {
		queued              string
		room, tooLate       int
		batch, excess, left string
	}{
		"all that fits goes, however late":        {"a1 a2 b1", 3, 9, "b1 a1 a2", "", ""},
		"the longest queue waits":                 {"a1 a2 a3 a4 b5 c6", 4, 0, "b5 c6 a1 a2", "", "a3 a4"},
		"two long queues share alike":             {"a1 a2 a3 a4 b1 b2 b3 c9", 5, 0, "c9 b1 b2 a1 a2", "", "b3 a3 a4"},
		"only the longest queue gives way":        {"b1 a1 a2 a3 a4 a5", 3, 3, "b1 a3 a4", "a1 a2", "a5"},
		"refunds go first and never give way":     {"a1 a5 A1 A2 A3", 2, 3, "A1 A2", "a1", "A3 a5"},
		"refunds do not crowd out another zone":   {"A1 A2 A3 b4", 2, 0, "b4 A1", "", "A2 A3"},
		"probes take no room":                     {"a1 a2 ?3 ?4", 1, 0, "?3 ?4 a1", "", "a2"},
		"with too little room, short queues lead": {"a1 a2 b3 c4", 2, 0, "b3 c4", "", "a1 a2"},
	} {
		q := queueOf(c.queued)
		batch, excess := q.take(c.room, time.Duration(c.tooLate)*time.Second)
		length := q.length
		left, _ := q.take(100, 0)
		got, want := []string{wordsOf(batch), wordsOf(excess), wordsOf(left)}, []string{c.batch, c.excess, c.left}
		if !slices.Equal(got, want) || length != len(left) || q.length != 0 || len(q.byZone) != 0 {
			t.Errorf("%s: got %q, with %d left by count; want %q", name, got, length, want)
		}
	}
}

func TestAFullQueueLosesTheNewestDecisionOfTheLongestQueue(t *testing.T) {
	q := queueOf("a1 a2 a3 B1 B2 B3 B4 b5")
	var evicted []*Call
	for c := q.evict(); c != nil; c = q.evict() {
		evicted = append(evicted, c)
	}
	if got := wordsOf(evicted); got != "a3 a2 a1 b5" || q.length != 4 {
		t.Errorf("got %s, and %d are left", got, q.length)
	}
}

func TestCallsThatArePutBackKeepTheirPosition(t *testing.T) {
	q := queueOf("a3 A4")
	q.putBack(callsOf("a1 A1 a2"))
	if batch, _ := q.take(9, 0); wordsOf(batch) != "A1 A4 a1 a2 a3" {
		t.Errorf("got %s", wordsOf(batch))
	}
}
