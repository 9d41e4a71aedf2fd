package slidingratelimit

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/routeinfo"
)

// This file is the zones that config does not name.

func (d *definition) derivedName(matcher string) string {
	return routeinfo.ZoneName(matcher, d.Key.String(), d.Algorithm, d.Rates)
}

// unusedName numbers the zones that derive one name in the config's order, so that they count apart.
func unusedName(name string, seen map[string]*definition, where ...zap.Field) string {
	numbered := name
	for n := 2; seen[numbered] != nil; n++ {
		numbered = fmt.Sprintf("%s_%d", name, n)
	}
	if numbered != name {
		caddy.Log().Named("http.handlers."+moduleName).With(zap.String("zone", numbered)).Warn(
			"this limiter derives the same name as an earlier one, so reordering them would swap their counts; give each a zone", where...)
	}
	return numbered
}

// nameFor names the zone of a handler that was written in JSON.
func (a *app) nameFor(ctx caddy.Context, d *definition) (string, error) {
	forName, whole := routeinfo.Matchers(ctx)
	name := d.derivedName(forName)
	if a.derived[name+whole] {
		return "", errors.New("two handlers without a zone have the same matcher, key, algorithm and windows, " +
			"so their counts cannot be told apart; give each a zone, or both the same one to share counts")
	}
	a.derived[name+whole] = true
	return unusedName(name, a.definitions), nil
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
			if existed && was != position && renumbered {
				a.out.Logger.Warn("this unnamed limiter takes over the counts and bans of an equal one that had its name before the reload; "+
					"give each a zone to keep them apart", zap.String("zone", name))
			}
		}
	}
}
