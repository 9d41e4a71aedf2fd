package storetest

import (
	"fmt"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

const hour = 60 * minute

func (tl *timeline) in(timezone string) *timeline {
	periods, err := calendar.Of(timezone)
	if err != nil {
		tl.Fatal(err)
	}
	other, limits := *tl, *tl.limits
	other.limits, limits.Calendar = &limits, periods
	return &other
}

// on sets the clock to a time on the wall of the timeline's zone.
func (tl *timeline) on(wall string) *timeline {
	location, _ := time.LoadLocation(tl.limits.Calendar.String())
	at, err := time.ParseInLocation(time.DateTime, wall, location)
	if err != nil {
		tl.Fatal(err)
	}
	return tl.at(at.UnixMilli() - epoch)
}

func calendarTimelines(t *testing.T, h Harness) {
	log := []algorithms.Algorithm{algorithms.Log}
	for _, limit := range []int64{3, 1_000_000} {
		h.story(t, fmt.Sprint("a month of ", limit, " is all back on the 1st"), log, rates(fmt.Sprint(limit, "/calendar-month")), func(tl *timeline) {
			tl = tl.in("America/New_York")
			tl.on("2025-10-01 00:00:00").take(1).admitted().resets(31 * 24 * hour)
			tl.on("2025-10-31 23:59:00").take(limit - 1).admitted().remaining(0).resets(minute)
			tl.take(1).refused().waits(minute)
			tl.on("2025-10-31 23:59:59.999").take(1).refused().waits(1)
			tl.on("2025-11-01 00:00:00").take(limit).admitted().resets(30*24*hour + hour)
			tl.take(1).refused()
		})
	}
	h.story(t, "a day goes with a sliding one, and may have 25 hours", log, rates("3/1d", "2/calendar-day"), func(tl *timeline) {
		tl = tl.in("America/New_York")
		tl.on("2025-11-01 23:00:00").passes(2, 3)
		tl.take(1).refused().waits(hour)
		tl.on("2025-11-02 00:00:00").passes(1, 3)
		tl.take(1).refused().waits(23 * hour)
		tl.on("2025-11-02 22:00:00").passes(1, 3)
		tl.take(1).refused().waits(2 * hour)
		tl.on("2025-11-03 00:00:00").passes(2, 3)
	})
	h.story(t, "a day of 26 hours is whole", log, rates("1/calendar-day"), func(tl *timeline) {
		tl = tl.in("Antarctica/Troll")
		tl.on("2025-10-26 00:00:00").take(1).admitted().resets(26 * hour)
		tl.on("2025-10-26 23:59:59").take(1).refused().waits(second)
	})
	h.story(t, "February has its leap day", log, rates("1/calendar-month"), func(tl *timeline) {
		tl.on("2028-02-28 12:00:00").take(1).admitted().resets(36 * hour)
		tl.on("2028-02-29 23:00:00").take(1).refused().waits(hour)
		tl.on("2028-03-01 00:00:00").take(1).admitted()
	})
	h.story(t, "a period takes the same room however much is used", log, rates("1000000/calendar-day"), func(tl *timeline) {
		tl.limits.MaxEntries = 3
		tl.passes(200, 200)
		before := len(h.Dump(tl.T, tl.limits.Zone))
		for i := range int64(200) {
			tl.at(i * minute).take(1).admitted().resets(24*hour - i*minute)
		}
		if after := len(h.Dump(tl.T, tl.limits.Zone)); after != before {
			tl.Errorf("the key grew from %d to %d bytes", before, after)
		}
	})
	h.story(t, "a refund stays in its period, and a late cost goes to the present one", log, rates("10/calendar-day"), func(tl *timeline) {
		late := tl.at(24*hour - 1).take(6).admitted()
		late.settle(-1).used(5)
		tl.at(24 * hour).take(2).used(2)
		late.settle(-5).used(2)
		late.settle(3).used(5).resets(24 * hour)
	})
	h.story(t, "a pending charge of the last period is not pending in this one", log, rates("2/calendar-day"), func(tl *timeline) {
		takeTracked := func(id uint64) *outcome {
			tracking := &store.Tracking{InFlight: store.InFlight{ID: id, Amount: 1}, Life: hour, Read: true}
			return tl.run(store.Op{Key: tl.key, Limits: tl.limits, Cost: 1, Amount: 1, Tracking: tracking})
		}
		tl.at(24*hour - 1)
		takeTracked(1).admitted()
		tl.at(24 * hour).take(1).admitted()
		takeTracked(2).admitted()
		refused := takeTracked(3).refused()
		refused.expect("what is pending", refused.Pending[0], 1)
	})
	h.story(t, "a lease ends with its period", log, rates("100/calendar-day"), func(tl *timeline) {
		last := tl.at(24*hour-10).lease(2, 20).grants(20).resets(10)
		last.expect("its life", tl.limits.LeaseLife(second, last.Now), 10)
		tl.at(24 * hour)
		last.carry(15, 2, 10).grants(10).used(10)
	})
	h.story(t, "another time zone frees nothing early", log, rates("2/calendar-day"), func(tl *timeline) {
		tl.at(12 * hour).take(1).resets(12 * hour)
		tokyo := tl.in("Asia/Tokyo")
		tokyo.take(1).admitted().resets(12 * hour)
		tokyo.at(15 * hour).take(1).refused()
		tokyo.at(24 * hour).take(1).used(1).resets(15 * hour)
	})
}
