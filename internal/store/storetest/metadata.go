package storetest

import (
	"fmt"
	"strconv"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

func (tl *timeline) metadata(op store.MetadataOp) *outcome {
	tl.Helper()
	return tl.run(store.Op{Kind: store.Metadata, Key: tl.key, Limits: tl.limits, Metadata: &op})
}

func (tl *timeline) writes(op store.MetadataOp, texts ...string) *outcome {
	tl.Helper()
	for _, text := range texts {
		op.Writes = append(op.Writes, store.Write{Text: text, Life: minute})
	}
	return tl.metadata(op)
}

func (tl *timeline) reads(want string, names ...string) {
	tl.Helper()
	if got := fmt.Sprintf("%q", tl.metadata(store.MetadataOp{Names: names}).Texts); got != want {
		tl.Errorf("%v are %s; want %s", names, got, want)
	}
}

func metadataTimelines(t *testing.T, h Harness) {
	if h.Local {
		return
	}
	both := []string{"a", "b"}
	h.story(t, "texts are written together, or not at all", logOnly, rates("5/1m"), func(tl *timeline) {
		tl.reads(`[""]`, "a")
		tl.writes(store.MetadataOp{Names: both, Guarded: true}, "1", "\x00é").admitted()
		tl.writes(store.MetadataOp{Names: both, Guarded: true}, "2", "2").refused()
		tl.reads(`["1" "\x00é" ""]`, "a", "b", "c")
		tl.of("another").reads(`[""]`, "a")
		tl.writes(store.MetadataOp{Names: both, Guarded: true, Expected: "1"}, "3", "").admitted()
		tl.reads(`["3" ""]`, both...)
		o := tl.at(second).metadata(store.MetadataOp{Names: []string{"a"}, Timed: true})
		o.expect("the clock", o.Clock, epoch+second)
	})
	t.Run("guarded writes from three nodes lose none", func(t *testing.T) {
		tl := h.start(t, 3, logOnly[0], "1000/1m")
		parallel(12, func(int) {
			for added := 0; added < 5; {
				tl.reads(`[""]`, "missing") // beside the takes and the writes in one batch
				tl.take(1)
				text := tl.metadata(store.MetadataOp{Names: []string{"a"}}).Texts[0]
				n, _ := strconv.Atoi(text)
				if tl.writes(store.MetadataOp{Names: []string{"a"}, Guarded: true, Expected: text}, strconv.Itoa(n+1)).OK {
					added++
				}
			}
		})
		tl.reads(`["60"]`, "a")
	})
}
