package slidingratelimit

import (
	"fmt"
	"runtime"
	"slices"
	"strings"

	"go.uber.org/zap"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/override"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/persist"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/zone"
)

// zoneFiles are where one config keeps a zone over a restart.
type zoneFiles struct {
	directory         *persist.Directory
	counts, overrides *persist.File
	journal           *persist.JournalFile // nil for a zone in memory, and until it starts

	definition *definition
	content    persist.Counts
}

// diskIgnoresCase is true of these systems' usual disks.
var diskIgnoresCase = runtime.GOOS == "darwin" || runtime.GOOS == "windows"

// openFiles returns the zone's files, which an earlier config may have open already.
func (a *app) openFiles(name string, d *definition, table *memory.Table) (*zoneFiles, error) {
	if diskIgnoresCase {
		for other := range a.files {
			if strings.EqualFold(name, other) {
				return nil, fmt.Errorf("the zones %s and %s would share their files, since the disk ignores letter case; rename one", other, name)
			}
		}
	}
	root, err := d.persistDirectory()
	if err != nil {
		return nil, err
	}
	f := &zoneFiles{definition: d, content: persist.Counts{
		Store:  memory.Store{Table: table, MaxBytes: d.MaxBytes},
		Limits: store.Limits{Algorithm: d.Algorithm}.WithRates(d.Rates), LongOnly: d.persist == persistLong,
	}}
	f.directory = keep(a, directoryID(root), func() *persist.Directory { return persist.OpenDirectory(root) }, (*persist.Directory).Close)
	f.counts = keep(a, countsFileID{root, stateID{name, d.Algorithm}}, func() *persist.File { return f.directory.CountsFile(name, d.Algorithm) }, (*persist.File).Close)
	f.overrides = keep(a, overridesFileID{root, name}, func() *persist.File { return f.directory.OverridesFile(name) }, (*persist.File).Close)
	a.releases = append(a.releases, func() {
		if f.journal != nil {
			f.journal.Close()
		}
	})
	return f, nil
}

// load reads the files only into tables that this config has created, since a running zone's tables
// are newer than its files. overrides is nil unless it is new.
func (f *zoneFiles) load(newCounts bool, overrides *override.Table) {
	if newCounts {
		f.counts.Load(f.content)
	}
	if overrides != nil {
		f.overrides.Load(overrides)
	}
}

// expectsCounts reports whether the zone's own rules give it any counts to save. f may be nil.
func (f *zoneFiles) expectsCounts() bool {
	return f != nil && (!f.content.LongOnly || f.definition.HasBans() || slices.ContainsFunc(f.definition.Sizes(), store.IsLong))
}

func (f *zoneFiles) start(z *zone.Zone, logger *zap.Logger) {
	byDefault := f.content.LongOnly && f.definition.directory == ""
	if byDefault && f.expectsCounts() {
		f.directory.Check(logger)
	}
	f.counts.Start(persist.Use{Content: f.content, Logger: z.Logger, ByDefault: byDefault})
	f.overrides.Start(persist.Use{Content: z.Limiter.Overrides, Logger: z.Logger, ByDefault: byDefault})
	if remote := z.Limiter.Remote(); remote != nil {
		f.journal = &persist.JournalFile{Directory: f.directory, Zone: z.Name, Algorithm: z.Algorithm, Remote: remote, Logger: z.Logger}
		f.journal.Resume()
	}
}

// saveChange saves the overrides after an operator's change. It schedules a save of the counts too,
// since the change may have reset a key.
func (f *zoneFiles) saveChange() error {
	f.counts.SaveSoon()
	return f.overrides.SaveNow()
}

func (f *zoneFiles) saveSoon() {
	f.counts.SaveSoon()
	f.overrides.SaveSoon()
}
