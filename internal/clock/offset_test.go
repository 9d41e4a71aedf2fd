package clock

import "testing"

func TestTheOffsetChangesOnlyWhenItIsOffByOverASecond(t *testing.T) {
	var o steadyOffset
	for _, step := range []struct{ measured, want int64 }{
		{1, 0}, {1000, 0}, {-1000, 0}, {1001, 1001}, {2001, 1001}, {1, 1001}, {0, 0}, {-5000, -5000},
	} {
		if got := o.follow(step.measured); got != step.want {
			t.Errorf("measured at %d, it is %d; want %d", step.measured, got, step.want)
		}
	}
}

func TestAnInjectedClockHasOnlyAnInjectedOffset(t *testing.T) {
	offset.Store(5000)
	Injected = func() int64 { return 7 }
	t.Cleanup(func() {
		Injected = nil
		InjectedOffset.Store(0)
		offset.Store(0)
	})
	for _, want := range []int64{0, 300, -300} {
		InjectedOffset.Store(want)
		if Offset() != want || OffsetAt(7) != want {
			t.Errorf("got %d and %d; want %d", Offset(), OffsetAt(7), want)
		}
	}
}

func TestTheSystemsClockIsReadOnceAMillisecond(t *testing.T) {
	const stale = 1 << 50
	OffsetAt(7)
	offset.Store(stale)
	if same, next := OffsetAt(7), OffsetAt(8); same != stale || next == stale {
		t.Errorf("got %d in the same millisecond, and %d in the next", same, next)
	}
}
