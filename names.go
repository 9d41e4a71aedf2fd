package slidingratelimit

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/routeinfo"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/setting"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// This file derives names for the zones that config does not name.

func (d *definition) derivedName(matcher string) string {
	return routeinfo.ZoneName(matcher, d.Key.String(), d.Algorithm, d.Rates)
}

// longWindow returns a window of the zone or its plans that is longer than a day, or "".
// Such a zone must be named, since an edit can change a derived name and so orphan the counts.
func (d *definition) longWindow() string {
	for _, size := range d.Sizes() {
		if size > (24*time.Hour).Milliseconds() && size != calendar.Day && size != store.Concurrent {
			return rate.FormatSize(size)
		}
	}
	return ""
}

// errUnnamed refuses a long window without a zone. The advice has the derived names, in
// backquotes, since Caddy's log and caddy reload escape double quotes.
func errUnnamed(window, advice string) error {
	return fmt.Errorf("a window longer than a day (%s) needs a zone, or an edit could orphan its counts; to keep any that it has, %s "+
		"(another name starts afresh, and leaves these counts to the next equal limiter without a zone)", window, advice)
}

// unusedName returns the first free name in a family: the zones that derive the same name. They are
// numbered in the config's order, so that they count apart. The search starts at last+1, and number 1
// has no suffix.
func unusedName(family string, last int, taken func(name string) bool) (name string, number int) {
	for number = last + 1; ; number++ {
		if name = family; number > 1 {
			name = fmt.Sprintf("%s_%d", family, number)
		}
		if !taken(name) {
			return name, number
		}
	}
}

func warnOfNumberedName(name string, where ...zap.Field) {
	caddy.Log().Named("http.handlers."+moduleName).With(zap.String("zone", name)).Warn(
		"this limiter derives the same name as an earlier one, so reordering them would swap their counts; give each a zone", where...)
}

// caddyfileNames has the zones of a Caddyfile's sites so far, or those of its named routes, which Caddy reads apart.
type caddyfileNames struct {
	inNamedRoutes bool
	zones         map[string]*definition
	lastNumbers   map[string]int // by family
	imported      importedLimiters
}

func newCaddyfileNames(inNamedRoutes bool) *caddyfileNames {
	return &caddyfileNames{inNamedRoutes: inNamedRoutes, zones: map[string]*definition{}, lastNumbers: map[string]int{}, imported: importedLimiters{}}
}

func (n *caddyfileNames) declare(name string, d *definition) error {
	if earlier := n.zones[name]; earlier != nil {
		return d.conflict(name, earlier)
	}
	n.zones[name] = d
	return nil
}

// derive returns the zone field for a directive that has none.
func (n *caddyfileNames) derive(d *definition, matcher string, l *setting.Line) (string, error) {
	family := d.derivedName(fmt.Sprint(matcher, n.inNamedRoutes))
	name, number := unusedName(family, n.lastNumbers[family], func(name string) bool { return n.zones[name] != nil })
	n.zones[name], n.lastNumbers[family] = d, number

	window := d.longWindow()
	if place, snippet := l.Import(); place != "" {
		note := n.imported.note(importedLimiter{
			Place: fmt.Sprintf("%s:%d", l.File, l.Line), Import: place, Snippet: snippet,
			Name: name, Window: window, InNamedRoute: n.inNamedRoutes, Order: len(n.zones),
		})
		if note != "" {
			return name + " " + note, nil
		}
	}
	if window != "" {
		return "", l.Wrap(errUnnamed(window, fmt.Sprintf("add `zone %s` to its block", name)))
	}
	if number > 1 {
		warnOfNumberedName(name, zap.String("file", l.File), zap.Int("line", l.Line))
	}
	return name, nil
}

// nameFor names the zone of a handler that was written in JSON.
func (a *app) nameFor(ctx caddy.Context, d *definition) (string, error) {
	forName, whole := routeinfo.Matchers(ctx)
	family := d.derivedName(forName)
	if a.derived[family+whole] {
		return "", errors.New("two handlers without a zone have the same matcher, key, algorithm and windows, " +
			"so their counts cannot be told apart; give each a zone, or both the same one to share counts")
	}
	a.derived[family+whole] = true
	name, number := unusedName(family, 0, func(name string) bool {
		return a.definitions[name] != nil || a.survey.CouldHaveComeFirst(ctx, name)
	})
	if window := d.longWindow(); window != "" {
		return "", fmt.Errorf("zone %s: %w", name, errUnnamed(window, fmt.Sprintf("add `\"zone\": %q` to the handler", name)))
	}
	if number > 1 {
		warnOfNumberedName(name)
	}
	return name, nil
}

// familyPattern matches a derived name without its number.
var familyPattern = regexp.MustCompile(`^auto_[0-9a-f]{8}`)

// families returns where each zone with a derived name stands, by family and then by name.
func (a *app) families() map[string]map[string]string {
	families, positions := map[string]map[string]string{}, a.survey.Positions()
	for name, z := range a.zones {
		family := familyPattern.FindString(name)
		if family == "" {
			continue
		}
		if families[family] == nil {
			families[family] = map[string]string{}
		}
		for _, place := range z.Places() {
			families[family][name] += positions[place]
		}
	}
	return families
}

// warnOfInheritedCounts tells of numbered names that this config gives to other limiters than
// the running one does. Stores hold the names, so they cannot be made to follow their limiters.
func (a *app) warnOfInheritedCounts(running *app) {
	earlier := running.families()
	if len(earlier) == 0 {
		return
	}
	for family, now := range a.families() {
		before := earlier[family]
		for name, position := range now {
			was, existed := before[name]
			renumbered := len(now) != len(before) || slices.Contains(slices.Collect(maps.Values(before)), position)
			// A zone with a long window has its name written out, so the name follows it.
			if existed && was != position && renumbered && a.definitions[name].longWindow() == "" {
				a.out.Logger.Warn("this unnamed limiter takes over the counts and bans of an equal one that had its name before the reload; "+
					"give each a zone to keep them apart", zap.String("zone", name))
			}
		}
	}
}

// importedLimiter is one import of a directive without a zone.
//
// One error should name all of a snippet's imports, so that one edit fixes them, but Caddy calls no
// hook after the last directive. So the adapter appends the imports to the zone field as a note, which
// makes the name invalid. The first such handler to be provisioned collects all the notes and rejects
// the config.
type importedLimiter struct {
	Place, Import string // each a file and line
	Snippet       string // empty for a file
	Name          string
	Window        string // empty unless it is long
	InNamedRoute  bool
	Order         int
}

// importedLimiters has, by place, the imports that are in no note yet.
type importedLimiters map[string]*pendingImports

type pendingImports struct {
	imports   []importedLimiter
	needsZone bool
}

// note records an import, and returns as JSON the directive's imports that are in no note yet. It
// returns "" until some import has a long window. Arguments can make the window short in other
// imports, which also need names once the directive has a zone.
func (all importedLimiters) note(l importedLimiter) string {
	p := cmp.Or(all[l.Place], new(pendingImports))
	all[l.Place] = p
	p.imports, p.needsZone = append(p.imports, l), p.needsZone || l.Window != ""
	if !p.needsZone {
		return ""
	}
	note := asJSON(p.imports)
	p.imports = nil
	return note
}

func notedIn(zoneField string) (imports []importedLimiter) {
	if _, note, _ := strings.Cut(zoneField, " "); note == "" || json.Unmarshal([]byte(note), &imports) != nil {
		return nil
	}
	return imports
}

// checkImports refuses a handler whose zone field has a note, with advice for all that do.
func checkImports(ctx caddy.Context, zoneField string) error {
	imports := notedIn(zoneField)
	if len(imports) == 0 {
		return nil
	}
	for _, field := range routeinfo.UnprovisionedZoneFields(ctx, moduleName) {
		imports = append(imports, notedIn(field)...)
	}
	slices.SortFunc(imports, func(a, b importedLimiter) int {
		if a.InNamedRoute == b.InNamedRoute {
			return cmp.Compare(a.Order, b.Order)
		}
		if a.InNamedRoute {
			return 1
		}
		return -1
	})
	imports = slices.Compact(imports) // a site is repeated in each of its servers

	var window string
	for _, l := range imports {
		window = cmp.Or(window, l.Window)
	}
	var advice []string
	for _, ofOneSource := range groupBy(imports, importedLimiter.source) {
		advice = append(advice, adviseOnImports(ofOneSource))
	}
	return errUnnamed(window, strings.Join(advice, "; "))
}

// source is the snippet or the file that is imported.
func (l importedLimiter) source() string {
	if l.Snippet != "" {
		return "(" + l.Snippet + ")"
	}
	return strings.TrimRight(l.Place, "0123456789")
}

// adviseOnImports says what to write for the limiters of one snippet or file.
func adviseOnImports(imports []importedLimiter) string {
	limiters := groupBy(imports, func(l importedLimiter) string { return l.Place })
	once := len(limiters) == len(imports)
	var zones []string
	for i, of := range limiters {
		name := fmt.Sprintf("{args[%d]}", i)
		if once {
			name = of[0].Name
		}
		zones = append(zones, fmt.Sprintf("`zone %s` to the limiter at %s", name, of[0].Place))
	}
	advice := "add " + strings.Join(zones, ", ")
	if once {
		return advice
	}

	source := cmp.Or(imports[0].Snippet, "...")
	var lines []string
	for _, ofOneLine := range groupBy(imports, func(l importedLimiter) string { return l.Import }) {
		var uses []string
		for use := range slices.Chunk(ofOneLine, len(limiters)) {
			var names []string
			for _, l := range use {
				names = append(names, l.Name)
			}
			uses = append(uses, strings.Join(names, " "))
		}
		line := fmt.Sprintf("`import %s %s` at %s", source, uses[0], ofOneLine[0].Import)
		if len(uses) > 1 { // Caddy does not tell where the outer imports are
			line = fmt.Sprintf("`import %s {args[:]}` at %s, which is itself imported, so give those imports `%s` in the order of the sites and then of the named routes",
				source, ofOneLine[0].Import, strings.Join(uses, "`, `"))
		}
		lines = append(lines, line)
	}
	return advice + ", and write " + strings.Join(lines, ", ") + "; if the imports have arguments already, put the names after those and raise the index to match"
}

// groupBy keeps the order, both of the groups and within each.
func groupBy[T any](items []T, keyOf func(T) string) (groups [][]T) {
	indexes := map[string]int{}
	for _, item := range items {
		key := keyOf(item)
		if _, known := indexes[key]; !known {
			indexes[key], groups = len(groups), append(groups, nil)
		}
		groups[indexes[key]] = append(groups[indexes[key]], item)
	}
	return groups
}
