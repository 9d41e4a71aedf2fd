package integration

import (
	"fmt"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testcaddy"
)

// atWall sets the clock to a time in New York.
func (f *fixture) atWall(wall string) {
	location, _ := time.LoadLocation("America/New_York")
	moment, _ := time.ParseInLocation(time.DateTime, wall, location)
	f.At(moment.Sub(testcaddy.Epoch))
}

func TestCalendarWindows(t *testing.T) {
	const newYork = "timezone America/New_York"
	everyStore(t, map[string]func(*fixture){
		"a month is all back on the 1st": func(f *fixture) {
			f.atWall("2025-10-31 23:59:00")
			f.Load(zoneOf("api", "3/calendar-month", newYork, "cost {query.cost}", fromHeader))
			f.Expect("200*3 429", "/").Has("Retry-After", "60", "RateLimit", `"api";r=0;t=60`, "RateLimit-Policy", `"api";q=3`)
			million := []string{"from", "192.0.2.2", "X-Rates", "1000000/calendar-month"}
			f.Expect("200*4 429", "/?cost=250000", million...).Has("Retry-After", "60")
			f.atWall("2025-11-01 00:00:00")
			f.Expect("200*3 429", "/").Has("Retry-After", fmt.Sprint((30*24+1)*3600))
			f.Expect("200*4 429", "/?cost=250000", million...)
		},
		"a day is decided together with a sliding one": func(f *fixture) {
			f.atWall("2025-11-01 23:00:00")
			f.Load(zoneOf("api", "3/day 2/calendar-day", newYork))
			f.Expect("200*2 429", "/").Has("RateLimit", `"api_calendar-day";r=0;t=3600`)
			f.atWall("2025-11-02 00:00:00")
			f.Expect("200", "/").Has("RateLimit", `"api_1d";r=0;t=82800, "api_calendar-day";r=1;t=90000`)
		},
		"a refund and a ban keep to the period": func(f *fixture) {
			f.atWall("2028-02-29 23:00:00")
			f.Load(zoneOf("api", "2/calendar-month", newYork, "count status 401", "ban 1m") + f.Backend(obedient))
			f.Expect("200*5", "/")
			f.Expect("401*2 429", "/?status=401").Has("Retry-After", "3600")
			f.atWall("2028-03-01 00:00:00")
			f.Expect("200", "/")
		},
		"a ban does not last for the month, so an upgrade ends the refusals": func(f *fixture) {
			f.Load(zoneOf("api", "1/calendar-month", "ban 1m", fromHeader))
			f.Expect("200 429", "/").Has("Retry-After", fmt.Sprint(13*24*3600))
			f.Expect("429", "/", rated("9/calendar-month")...).Has("Retry-After", "60")
			f.At(time.Minute)
			f.Expect("200", "/", rated("9/calendar-month")...)
		},
		"a request waits for midnight": func(f *fixture) {
			f.atWall("2025-10-31 23:59:59.900")
			f.Load(zoneOf("api", "2/calendar-day", newYork, "max_wait 1m"))
			f.Expect("200*2", "/")
			waiters := f.parallel(2, "/")
			f.awaitWaiters("api", 2)
			f.Expect("429", "/").Has("Retry-After", "86401")
			f.atWall("2025-11-01 00:00:00")
			equal(f, "the waiters", waiters(), map[int]int{200: 2})
			f.Expect("429", "/").Has("Retry-After", "86400")
		},
	})
}
