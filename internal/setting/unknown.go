package setting

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/dustin/go-humanize/english"
)

// foreignWords are other limiters' options, with what to do instead.
var foreignWords = map[string]string{
	"events":          "write limit",
	"max_events":      "write limit",
	"requests":        "write limit",
	"max":             "write limit",
	"average":         "write limit",
	"period":          "write window",
	"interval":        "write window",
	"duration":        "write window",
	"rates":           "write rate",
	"plans":           "write plan, with a placeholder and a block",
	"count_status":    "write count status",
	"name":            "write zone",
	"burst":           "a sliding window allows bursts up to its limit; to bound them, add a shorter window, as in rate 10/1s 100/1m, and to delay what is over, write max_wait 5s",
	"nodelay":         "requests are delayed only under max_wait, so remove it",
	"delay":           "to have requests wait for room, write max_wait 5s",
	"queue":           "to have requests wait for room, write max_wait 5s",
	"max_delay":       "write max_wait",
	"concurrent":      "write rate 4/concurrent, for four requests at once",
	"limit_conn":      "write rate 4/concurrent, for four requests at once",
	"match":           "put a matcher right after the directive's name",
	"distributed":     "share counts with redis or postgres",
	"storage":         "share counts with redis or postgres",
	"store":           "write memory, redis or postgres",
	"sweep_interval":  "idle keys are freed unaided, so remove it",
	"disable_metrics": "metrics have no label for keys and stay small, so remove it",
	"log_key":         "write show_keys",
	"dry_run":         "write mode observe",
	"whitelist":       "write exempt",
	"allowlist":       "write exempt",
	"db":              "put the database in the address, as in redis://localhost:6379/2",
}

// Foreign says what to do instead, if text is another limiter's option. word is text without any
// value, such as burst for nginx's burst=20.
func Foreign(text string) (word, advice string) {
	word, _, _ = strings.Cut(text, "=")
	return word, foreignWords[strings.ToLower(word)]
}

// unknown explains a word that is not in the grammar of its block.
func (p *Parser) unknown(word string, here Grammar) error {
	name := strings.ToLower(word)
	foreign, advice := Foreign(word)
	var homes []string
	for home, grammar := range p.homes {
		if grammar[name] != nil {
			homes = append(homes, home)
		}
	}
	switch {
	case len(homes) > 0:
		slices.Sort(homes)
		return fmt.Errorf("%s is misplaced; move it to %s", name, english.WordSeries(homes, "or"))
	case advice != "":
		return fmt.Errorf("%q is not an option; %s", foreign, advice)
	}
	// A URL on a line of its own may hold a password.
	return fmt.Errorf("%q is not an option; use %s", WithoutSecrets(word), english.WordSeries(slices.Sorted(maps.Keys(here)), "or"))
}
