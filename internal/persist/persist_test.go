package persist

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
)

// process is a zone's memory and its file, on synctest's clock.
type process struct {
	*File
	t      *testing.T
	counts Counts
	logs   *observer.ObservedLogs
}

var hourly = &store.Limits{MaxEntries: 100, Windows: []algorithms.Window{{Limit: 100, Size: 3_600_000}}}

// boot takes no lock, so that a test can look at the files of a process that runs.
func boot(t *testing.T, path string) *process {
	return bootIn(t, &Directory{root: filepath.Dir(path), set: filepath.Dir(path)})
}

func bootIn(t *testing.T, d *Directory) *process {
	table := memory.NewTable(func() int64 { return time.Now().UnixMilli() })
	p := &process{File: d.CountsFile("api", algorithms.Log), t: t, counts: Counts{Store: memory.Store{Table: table, MaxBytes: 1 << 20}, Limits: hourly}}
	p.Load(p.counts)
	return p
}

func (p *process) serve() *process {
	core, logs := observer.New(zap.InfoLevel)
	p.logs = logs
	p.Start(Use{Content: p.counts, Logger: zap.New(core), ByDefault: p.counts.LongOnly})
	synctest.Wait()
	return p
}

func (p *process) Close() {
	p.File.Close()
	p.directory.Close()
}

func (p *process) do(kind store.Kind, amount int64) int64 {
	result := store.Result{Readings: make([]store.Reading, 1)}
	_ = p.counts.Store.Do(&store.Op{Kind: kind, Cost: 1, Amount: amount, Limits: hourly}, &result)
	return result.Readings[0].Current
}

func (p *process) hasUsed(want int64) {
	p.t.Helper()
	if got := p.do(store.Take, 0); got != want {
		p.t.Errorf("%d are used; want %d", got, want)
	}
}

func (p *process) hasLogged(want ...string) {
	p.t.Helper()
	var got []string
	for _, entry := range p.logs.TakeAll() {
		got = append(got, entry.Message)
	}
	if !slices.Equal(got, want) {
		p.t.Errorf("the log has %q; want %q", got, want)
	}
}

func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func TestAKillLosesAtMostThirtySecondsAndAStopNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "new", "api.log.counts")
		running := boot(t, path).serve()
		running.do(store.Take, 2)
		pass(30 * time.Second)
		running.do(store.Take, 3)
		boot(t, path).hasUsed(2)
		running.Close()
		running.hasLogged()

		restarted := boot(t, path).serve()
		restarted.hasUsed(5)
		pass(30 * time.Second)
		restarted.do(store.Reset, 0)
		restarted.Close()
		boot(t, path).hasUsed(0)

		files, _ := filepath.Glob(filepath.Join(filepath.Dir(path), "api*"))
		if info, err := os.Stat(path); err != nil || info.Mode() != 0o600 || len(files) != 1 || filepath.Base(files[0]) != "api.log.counts" {
			t.Errorf("the files are %v: %v, %v", files, info, err)
		}
	})
}

func TestAnIdleZoneIsNotSavedAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "api.log.counts")
		idle := boot(t, path).serve()
		if err := os.Remove(path); err != nil {
			t.Fatal(err)
		}
		pass(time.Hour)
		idle.Close()
		if _, err := os.Stat(path); !errors.Is(err, os.ErrNotExist) {
			t.Error("it was")
		}
	})
}

func TestADamagedFileIsSetAsideOnlyByAConfigThatServes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "api.log.counts")
		if err := os.WriteFile(path, []byte("SRLC"), 0o600); err != nil {
			t.Fatal(err)
		}
		boot(t, path).Close()
		running := boot(t, path).serve()
		running.hasLogged("saved counts cannot be loaded, so the zone starts afresh")
		running.do(store.Take, 1)
		running.Close()
		boot(t, path).hasUsed(1)
		if kept, err := os.ReadFile(path + ".damaged"); string(kept) != "SRLC" {
			t.Errorf("what was set aside is %q: %v", kept, err)
		}
	})
}

func TestADirectoryThatCannotBeWrittenIsReportedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// A file in its place stops even root.
		blocker := filepath.Join(t.TempDir(), "directory")
		if err := os.WriteFile(blocker, nil, 0o600); err != nil {
			t.Fatal(err)
		}
		path := filepath.Join(blocker, "api.log.counts")
		running := boot(t, path).serve()
		defer running.Close()
		running.do(store.Take, 1)
		pass(time.Minute)
		running.hasLogged("counts cannot be saved, and a restart would lose them")

		if err := os.Remove(blocker); err != nil {
			t.Fatal(err)
		}
		pass(30 * time.Second)
		running.hasLogged("counts are saved again")
		boot(t, path).hasUsed(1)
	})
}

func TestProcessesThatShareADirectoryKeepTheirOwnFiles(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		root := t.TempDir()
		for _, before := range []int64{0, 1} {
			// All look for their files before any has saved.
			var all []*process
			for range 3 {
				all = append(all, bootIn(t, OpenDirectory(root)))
			}
			for i, p := range all {
				p.serve().hasUsed(before * int64(i+1))
				p.do(store.Take, int64(i+1))
			}
			for i, set := range []string{"", "2", "3"} {
				all[i].Close()
				if want := filepath.Join(root, set, "api.log.counts"); all[i].Path() != want {
					t.Errorf("process %d has %s; want %s", i+1, all[i].Path(), want)
				}
			}
		}
		// The lowest set that is free is taken, whatever came before.
		next := bootIn(t, OpenDirectory(root))
		defer next.Close()
		next.hasUsed(2)
	})
}

func TestADirectoryThatNobodyAskedForGivesOneWarning(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		blocker := filepath.Join(t.TempDir(), "directory")
		if err := os.WriteFile(blocker, nil, 0o600); err != nil {
			t.Fatal(err)
		}
		directory, warnings := OpenDirectory(blocker), 0
		for range 3 {
			p := bootIn(t, directory)
			p.counts.LongOnly = true
			p.serve().do(store.Take, 1)
			pass(time.Minute)
			if p.SaveNow() == nil {
				t.Error("the saving did not fail")
			}
			p.Close()
			warnings += p.logs.FilterLevelExact(zap.WarnLevel).Len() - p.logs.FilterLevelExact(zap.ErrorLevel).Len()
		}
		if warnings != 1 {
			t.Errorf("%d warnings", warnings)
		}
	})
}
