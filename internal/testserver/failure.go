package testserver

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
)

// Failures runs a test and its cleanups, and returns what they failed with instead of
// failing t. With it, a test can show that a helper's check fails when it should.
func Failures(t testing.TB, test func(t testing.TB)) string {
	r := &failureRecorder{TB: t}
	// Each step has a goroutine of its own, which Fatal ends.
	var step sync.WaitGroup
	step.Go(func() { test(r) })
	step.Wait()
	for _, cleanup := range slices.Backward(r.cleanups) {
		step.Go(cleanup)
		step.Wait()
	}
	return strings.Join(r.failures, "\n")
}

type failureRecorder struct {
	testing.TB
	failures []string
	cleanups []func()
}

func (r *failureRecorder) Cleanup(cleanup func()) { r.cleanups = append(r.cleanups, cleanup) }

func (r *failureRecorder) Error(args ...any) { r.failures = append(r.failures, fmt.Sprint(args...)) }

func (r *failureRecorder) Errorf(format string, args ...any) { r.Error(fmt.Sprintf(format, args...)) }

func (r *failureRecorder) Fatal(args ...any) {
	r.Error(args...)
	runtime.Goexit()
}

func (r *failureRecorder) Fatalf(format string, args ...any) { r.Fatal(fmt.Sprintf(format, args...)) }
