package slidingratelimit

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"strings"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/setting"
)

const (
	defaultMaxSize = 128 << 20
	leastMaxSize   = 4 << 10
)

// Memory configures the memory store.
type Memory struct {
	// The most bytes that the zone's keys may hold, taken only as needed. Beyond
	// it, the keys that have used least are forgotten. Default: 128 MiB.
	MaxSize *int64 `json:"max_size,omitempty"`

	// What is kept over a restart: everything if true, and nothing if false. By default it
	// is windows of an hour or more, bans, grants, and what a shared store has yet to take.
	// Files are saved at a clean stop and every 30 s.
	Persist *bool `json:"persist,omitempty"`

	// Where those files are. It can hold `{env.*}`. Default: `sliding_ratelimit` in
	// Caddy's data directory.
	Directory string `json:"directory,omitempty"`
}

// persistence is what a zone keeps over a restart.
type persistence uint8

const (
	persistLong persistence = iota
	persistAll
	persistOff
)

func (d *definition) persistText() string {
	in := "in " + cmp.Or(d.directory, "the data directory")
	return [...]string{persistLong: "what is long, " + in, persistAll: in, persistOff: "off"}[d.persist]
}

func readMemory(p *setting.Parser, to **Memory) setting.Reader {
	return func(l *setting.Line) error {
		if len(l.Args) > 0 {
			return errors.New("it takes no value; put max_size or persist in a block under it")
		}
		if len(l.Block) == 0 {
			return nil
		}
		*to = new(Memory)
		return p.Block("memory", l, (*to).grammar())
	}
}

func (m *Memory) grammar() setting.Grammar {
	return setting.Grammar{"max_size": setting.Size(&m.MaxSize, leastMaxSize, "128MiB"), "persist": m.readPersist}
}

func (m *Memory) readPersist(l *setting.Line) error {
	m.Persist = new(true)
	if err := l.Expect(0, 1, "a directory, off or no value"); err != nil || len(l.Args) == 0 {
		return err
	}
	switch strings.ToLower(l.Args[0]) {
	case "off":
		m.Persist = new(false)
		return nil
	case "on", "true", "false", "yes", "no", "none", "all":
		return fmt.Errorf("%q would be a directory; write persist alone to keep everything, or persist off to keep nothing", l.Args[0])
	}
	if _, err := rate.ParseDuration(l.Args[0]); err == nil && strings.ContainsAny(l.Args[0], "0123456789") {
		return fmt.Errorf("%q would be a directory; it always saves every 30 s, so write persist alone", l.Args[0])
	}
	return setting.HostText(&m.Directory)(l)
}

// withDefaults takes from the global option what the block leaves out. Either may be nil.
func (m *Memory) withDefaults(global *Memory) *Memory {
	if m == nil || global == nil {
		return cmp.Or(m, global)
	}
	merged := &Memory{MaxSize: cmp.Or(m.MaxSize, global.MaxSize), Persist: cmp.Or(m.Persist, global.Persist)}
	if merged.persistence() != persistOff {
		merged.Directory = cmp.Or(m.Directory, global.Directory)
	}
	return merged
}

func (m *Memory) persistence() persistence {
	switch {
	case m.Persist == nil:
		return persistLong
	case *m.Persist:
		return persistAll
	}
	return persistOff
}

// hasBareMemory reports whether the directive has memory without a block, which opts out of the global
// option's shared store.
func hasBareMemory(p *setting.Parser) bool {
	l := p.Line("memory")
	return l != nil && !l.Braces
}

func (h *Handler) checkBareMemory(p *setting.Parser) error {
	var c setting.Checker
	if hasBareMemory(p) && len(h.storeBlocks()) > 0 {
		c.Failf("memory", "on its own it means no shared store, but one is set here; remove it, or give it max_size to size the fallback")
	}
	return c.Err
}

// check fills in the zone's part. It reads nothing from the host.
func (m *Memory) check(c *setting.Checker, d *definition) {
	d.MaxBytes = c.Number("memory max_size", m.MaxSize, defaultMaxSize, leastMaxSize, math.MaxInt64)
	d.persist, d.directory = m.persistence(), m.Directory
	switch {
	case m.Directory != "" && d.persist == persistOff:
		c.Failf("memory directory", "it has no effect while persist is false; remove one of them")
	case strings.ContainsAny(setting.OnAnyHost(m.Directory), "{}"):
		c.Failf("memory persist", "%q has a placeholder that is unknown when Caddy starts; use a plain path, or {env.*}", m.Directory)
	case strings.HasPrefix(m.Directory, "~"):
		c.Failf("memory persist", "%q starts with ~, which only a shell expands; write the whole path, or {env.HOME}", m.Directory)
	}
}

// persistDirectory returns the whole path of the zone's directory on this host.
func (d *definition) persistDirectory() (string, error) {
	var host setting.Host
	directory, err := filepath.Abs(cmp.Or(host.Expand("memory persist", d.directory), filepath.Join(caddy.AppDataDir(), moduleName)))
	host.Check("memory persist", err)
	return directory, host.Err
}
