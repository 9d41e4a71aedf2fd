package routeinfo

import (
	"path"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// This file chooses the requests to simulate, from the paths that a site's own matchers name.

const (
	// anyText fills a wildcard. No config names it.
	anyText = "any-text-0"

	// A step is one sample at one route. A site that would take the config past this
	// many is simulated only with an unknown path, which keeps the start quick.
	maxSteps = 100_000
)

// sample is a path to ask for, and the pattern that it stands for. Both are empty for an unknown path.
type sample struct {
	asked, pattern string

	// anyFile makes a wildcard stand for a file that it matches, if there is one.
	anyFile bool
}

// samplesFor returns none for routes without a limiter.
func samplesFor(routes routeList, stepsLeft *int) []sample {
	if !routes.contains(func(h handler) bool { return h.limiter != nil }) {
		return nil
	}
	patterns, rewrites, length := []string{"/*"}, routes.contains(func(h handler) bool { return h.name == "rewrite" }), 0
	routes.walk(nil, func(r route, within []caddyhttp.MatcherSets) {
		if r.isSecond {
			return
		}
		length++
		for _, pattern := range patternsOf(r.MatcherSets) {
			spellings := []string{pattern}
			if rewrites {
				spellings = append(spellings, beforeRewrites(pattern)...)
			}
			for _, spelling := range spellings {
				patterns = append(append(patterns, spelling), underOuter(spelling, within[:len(within)-1])...)
			}
		}
	})
	samples, seen := []sample{{}}, map[string]bool{}
	for _, pattern := range patterns {
		asked := "/" + strings.TrimPrefix(strings.ReplaceAll(pattern, "*", anyText), "/")
		if seen[asked] {
			continue
		}
		seen[asked], samples = true, append(samples, sample{asked, pattern, false})
		if strings.Contains(pattern, "*") {
			samples = append(samples, sample{asked, pattern, true})
		}
	}
	if len(samples)*length > *stepsLeft {
		return samples[:1]
	}
	*stepsLeft -= len(samples) * length
	return samples
}

func patternsOf(sets caddyhttp.MatcherSets) (patterns []string) {
	for _, matcher := range slices.Concat(sets...) {
		switch m := matcher.(type) {
		case *caddyhttp.MatchPath:
			patterns = append(patterns, *m...)
		case *caddyhttp.MatchPathRE:
			for _, start := range fixedStarts(m) {
				patterns = append(patterns, start+"*")
			}
		case *caddyhttp.MatchNot:
			patterns = append(patterns, patternsOf(m.MatcherSets)...)
		}
	}
	return patterns
}

// underOuter returns a pattern as a client must spell it inside blocks such as handle_path /api/*.
func underOuter(pattern string, around []caddyhttp.MatcherSets) (joined []string) {
	prefixes := []string{""}
	for _, sets := range around {
		var longer []string
		for _, outer := range patternsOf(sets) {
			prefix, isPrefix := strings.CutSuffix(outer, "*")
			prefix = strings.TrimSuffix(prefix, "/")
			// A pattern that repeats the prefix is far more likely a mistake than meant for /api/api.
			if isPrefix && !strings.HasPrefix(pattern, prefix) {
				longer = append(longer, prefix, prefixes[len(prefixes)-1]+prefix)
			}
		}
		prefixes = union(prefixes, longer)
	}
	for _, prefix := range prefixes[1:] {
		joined = append(joined, prefix+"/"+strings.TrimPrefix(pattern, "/"))
	}
	return joined
}

// beforeRewrites returns what a client may have asked for, if a rewrite has added an extension
// or leading directories. For /v2/about.html that is /v2/about and /about.html.
func beforeRewrites(pattern string) []string {
	shorter := []string{strings.TrimSuffix(pattern, path.Ext(pattern))}
	for i := 1; i < len(pattern); i++ {
		if pattern[i] == '/' {
			shorter = append(shorter, pattern[i:])
		}
	}
	return shorter
}
