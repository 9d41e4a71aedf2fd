package routeinfo

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/fileserver"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/rewrite"
)

// This file is what matchers and rewrites make of a simulated request's path.

// matchResult is a matcher's answer. The least of several is their "and", and the greatest their "or".
type matchResult uint8

const (
	no matchResult = iota
	maybe
	yes
)

func resultOf(matches bool, err error) matchResult {
	switch {
	case err != nil:
		return maybe
	case matches:
		return yes
	}
	return no
}

const (
	unknownRoot = "{http.unknown}"
	matchedFile = "http.matchers.file.relative"
)

var (
	anyPlaceholder = regexp.MustCompile(`\{[a-z][^{}"]*\}`)
	knownValue     = regexp.MustCompile(`^\{(env\.|http\.request\.(orig_)?uri|http\.matchers\.file\.)`)
)

// isKnown reports whether a simulated request has a value for every placeholder in text.
func isKnown(text string) bool {
	return !slices.ContainsFunc(anyPlaceholder.FindAllString(text, -1), func(p string) bool { return !knownValue.MatchString(p) })
}

// at returns the simulated request with another path, and a request of its own.
func (req simulatedRequest) at(path string) simulatedRequest {
	req.path = path
	request := (&http.Request{URL: &url.URL{Path: req.asked}, Header: http.Header{}}).WithContext(context.Background())
	req.http = caddyhttp.PrepareRequest(request, caddy.NewReplacer(), nil, nil)
	req.http.URL.Path = path
	return req
}

func (req simulatedRequest) unrewritten() simulatedRequest {
	req.path, req.http = req.asked, req.original
	return req
}

func (req simulatedRequest) replacer() *caddy.Replacer {
	return req.http.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
}

func (req simulatedRequest) shownPath() string { return strings.ReplaceAll(req.path, anyText, "*") }

func (req simulatedRequest) matches(sets caddyhttp.MatcherSets) matchResult {
	if len(sets) == 0 {
		return yes
	}
	anySet := no
	for _, set := range sets {
		all := yes
		for _, matcher := range set {
			all = min(all, req.matchesOne(matcher))
		}
		anySet = max(anySet, all)
	}
	return anySet
}

func (req simulatedRequest) matchesOne(matcher any) matchResult {
	switch m := matcher.(type) {
	case *caddyhttp.MatchNot:
		if len(m.MatcherSets) > 0 {
			return yes - req.matches(m.MatcherSets) // maybe stays maybe
		}
	case *caddyhttp.MatchPath:
		switch {
		case slices.Contains(*m, "*") || slices.Contains(*m, "/*"):
			return yes
		case req.path != "" && !slices.ContainsFunc(*m, anyPlaceholder.MatchString):
			return resultOf(m.MatchWithError(req.http))
		}
	case *caddyhttp.MatchPathRE:
		starts := fixedStarts(m)
		if req.path != "" && starts != nil && !slices.ContainsFunc(starts, func(start string) bool { return strings.HasPrefix(req.path, start) }) {
			return no
		}
	case *fileserver.MatchFile:
		return req.findsFile(*m)
	}
	return maybe
}

var anchoredText = regexp.MustCompile(`^\^(/[\w/-]*)(?:\((?:\?:)?([\w/|-]+)\))?(?:[^|?*{][^|]*)?$`)

// fixedStarts returns prefixes such that every path that the expression matches begins with one of
// them. It understands expressions like ^/api/ and ^/(login|join), and returns nil for others.
func fixedStarts(m *caddyhttp.MatchPathRE) (starts []string) {
	match := anchoredText.FindStringSubmatch(m.Pattern)
	if match == nil {
		return nil
	}
	for choice := range strings.SplitSeq(match[2], "|") {
		starts = append(starts, match[1]+choice)
	}
	return starts
}

// findsFile looks at the disk, since try_files leaves the path of an existing file alone. It
// takes a fallback such as /index.php to be there, as it will be once the site is deployed.
func (req simulatedRequest) findsFile(m fileserver.MatchFile) matchResult {
	m.Root = strings.ReplaceAll(m.Root, "{http.vars.root}", cmp.Or(req.root, "."))
	listed := strings.Join(m.TryFiles, " ")
	if req.path == "" || listed == "" || !isKnown(m.Root+listed) {
		return maybe
	}
	fallback, pattern := m.TryFiles[len(m.TryFiles)-1], req.shownPath()
	if !anyPlaceholder.MatchString(listed) && !strings.Contains(fallback, "index.") {
		return maybe // a switch, such as maintenance.on
	}
	if req.standsForFile(m, pattern) {
		req.replacer().Set(matchedFile, req.path)
		return yes
	}
	found := resultOf(m.MatchWithError(req.http))
	if found == no && !anyPlaceholder.MatchString(fallback) {
		req.replacer().Set(matchedFile, "/"+strings.TrimPrefix(fallback, "/"))
		return yes
	}
	return found
}

// standsForFile reports whether the simulated request's path is to be taken for that of a file.
func (req simulatedRequest) standsForFile(m fileserver.MatchFile, pattern string) bool {
	finds := func(files ...string) bool {
		m.TryFiles, m.TryPolicy = files, ""
		return resultOf(m.MatchWithError(req.http)) == yes
	}
	switch {
	case !anyPlaceholder.MatchString(m.TryFiles[0]) || strings.Contains(pattern, "*") && !req.anyFile:
		return false
	case req.anyFile && !strings.HasSuffix(pattern, "*"):
		return true // one such as *.zip may be in any directory
	case !finds("/index.*"):
		// The site is not on this disk, as in a check before it is deployed, so the path's looks decide.
		return path.Ext(pattern) != "" || strings.HasSuffix(pattern, "/*")
	}
	return req.anyFile && finds(pattern, pattern+"/", pattern+"/*")
}

func (req simulatedRequest) rewritten(by *rewrite.Rewrite) simulatedRequest {
	pathOnly := *by
	pathOnly.URI, _, _ = strings.Cut(by.URI, "?")
	pathOnly.Method, pathOnly.Query = "", nil
	config, _ := json.Marshal(pathOnly) // it came from JSON
	if req.path == "" || !isKnown(string(config)) {
		req.path = ""
		return req
	}
	file, _ := req.replacer().Get(matchedFile)
	req = req.at(req.path)
	req.replacer().Set(matchedFile, file)
	pathOnly.Rewrite(req.http, req.replacer())
	req.path = req.http.URL.Path
	return req
}
