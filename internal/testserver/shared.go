package testserver

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
)

// shared holds the servers that all tests of a package may use. Each is started
// by the first test that asks for it.
var shared struct {
	redis    lazy[*Redis]
	cluster  lazy[[]*Redis]
	postgres lazy[*Postgres]

	namespaces atomic.Int64
	allowed    atomic.Bool

	mu       sync.Mutex
	cleanups []func()
}

// Main runs a package's tests, and then stops the servers that they shared.
// A package that shares servers calls it from TestMain.
func Main(m interface{ Run() int }) {
	shared.allowed.Store(true)
	m.Run()
	for _, cleanup := range slices.Backward(shared.cleanups) {
		cleanup()
	}
}

// SharedRedis returns the package's standalone server. A test keeps to its own
// Namespace there. One that stops, reconfigures or measures a server starts its own.
func SharedRedis(t T) *Redis {
	t.Helper()
	return shared.redis.get(t, func(t T) *Redis { return StartRedis(t) }).lendTo(t)
}

// SharedCluster returns the masters of the package's Cluster, on the terms of SharedRedis.
func SharedCluster(t T) (masters []*Redis) {
	t.Helper()
	for _, master := range shared.cluster.get(t, func(t T) []*Redis { return StartCluster(t, 0) }) {
		masters = append(masters, master.lendTo(t))
	}
	return masters
}

// SharedPostgres returns the package's server, on the terms of SharedRedis.
func SharedPostgres(t T) *Postgres {
	t.Helper()
	p := *shared.postgres.get(t, func(t T) *Postgres { return StartPostgres(t, "-c", "max_connections=300") })
	p.Process = p.lendTo(t)
	return &p
}

// Namespace returns a new name that is fit for a key prefix or a table.
func Namespace() string { return fmt.Sprint("test", shared.namespaces.Add(1)) }

// lazy is like sync.OnceValue, but tries again if a test was skipped or failed in start.
type lazy[S any] struct {
	mu      sync.Mutex
	started bool
	server  S
}

func (l *lazy[S]) get(t T, start func(T) S) S {
	t.Helper()
	if !shared.allowed.Load() {
		t.Fatal("nothing would stop a shared server; call testserver.Main from TestMain")
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.started {
		l.server = start(packageScope{t})
		l.started = true
	}
	return l.server
}

// packageScope puts a test's cleanups off until the package's tests have ended.
type packageScope struct{ T }

func (packageScope) Failed() bool { return false }

func (packageScope) Cleanup(cleanup func()) {
	shared.mu.Lock()
	defer shared.mu.Unlock()
	shared.cleanups = append(shared.cleanups, cleanup)
}

// lendTo returns a handle whose failures are those of t, and that sends no signal.
func (p *Process) lendTo(t T) *Process {
	lent := &Process{t: t, command: p.command, log: p.log, running: p.running, lent: true}
	t.Cleanup(lent.logIfFailed)
	return lent
}

func (r *Redis) lendTo(t T) *Redis {
	return &Redis{Process: r.Process.lendTo(t), Port: r.Port, Address: r.Address, Client: r.Client}
}
