package live

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// during returns the sample of two seconds in which traffic comes.
func during(t *testing.T, zone string, traffic func()) *Sample {
	go func() {
		time.Sleep(time.Second)
		traffic()
	}()
	sample, err := Take(t.Context(), zone, 2*time.Second, 1<<20)
	if err != nil {
		t.Fatal(err)
	}
	return sample
}

func TestAFloodOfDistinctPathsNeitherGrowsASampleNorHidesItsLeader(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sample := during(t, "", func() {
			for i := range 100_000 {
				Arrived(&Request{Path: fmt.Sprint("/", i), Agent: strings.Repeat("\x1b", 5000)})
				if i%100 == 0 {
					Arrived(&Request{Path: "/login"})
				}
			}
		})
		if first := sample.Paths[0]; first.Name != "/login" || first.Requests != 500 || len(sample.Paths) > sets*ways {
			t.Errorf("of %d paths the first is %+v", len(sample.Paths), first)
		}
		if agent := sample.UserAgents[0].Name; agent != strings.Repeat(`\x1b`, longestText) {
			t.Errorf("the agent is %.50q, of %d bytes", agent, len(agent))
		}
	})
}

func TestARequestThatMeetsTwoZonesCountsOnceInAllAndOnceInEach(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for zone, want := range map[string]float64{"": 0.5, "first": 0.5, "second": 0.5, "other": 0} {
			sample := during(t, zone, func() {
				Arrived(&Request{Zone: "first"})
				Arrived(&Request{Zone: "second", Again: true})
			})
			if sample.Requests != want {
				t.Errorf("zone %q has %v requests a second; want %v", zone, sample.Requests, want)
			}
		}
	})
}

func TestWatchersAreLimitedAndLeaveNothingBehind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		for range mostSamplers {
			go func() { _, _ = Take(ctx, "", time.Minute, 1) }()
		}
		synctest.Wait()
		if _, err := Take(ctx, "", time.Minute, 1); !errors.Is(err, ErrBusy) {
			t.Errorf("one more got %v", err)
		}
		cancel()
		if synctest.Wait(); IsWatched() {
			t.Error("requests are still noted")
		}
	})
}
