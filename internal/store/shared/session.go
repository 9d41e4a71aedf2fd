package shared

import (
	"maps"
	"sync"
	"time"
)

// session is an open backend, its pipelines, and the clock of their deadlines.
type session struct {
	*Store
	backend   Backend
	pipelines map[string]*pipeline
	clock     deadlineClock
	hasWork   sync.Cond // there is work, or the store is closed
	dials     int       // how many connections have been begun
	ended     bool
	workers   sync.WaitGroup
}

// openSession needs the store's lock.
func (s *Store) openSession() *session {
	if s.session == nil {
		s.session = &session{Store: s, backend: s.open(s.subscribers.advice), pipelines: map[string]*pipeline{}, clock: deadlineClock{lastTick: time.Now()}}
		s.session.hasWork.L = &s.mu
		s.sessions.Go(s.session.runTicker)
	}
	return s.session
}

func (s *session) pipeline(name string) *pipeline {
	if p := s.pipelines[name]; p != nil {
		return p
	}
	// A new server often stands in for a server that has left.
	maps.DeleteFunc(s.pipelines, func(name string, p *pipeline) bool {
		gone := !p.busy() && !p.connecting() && s.backend.Connections(name) == 0
		if gone {
			p.hangUp(ErrDown)
		}
		return gone
	})
	s.pipelines[name] = newPipeline(s, name)
	return s.pipelines[name]
}

// runTicker ticks while there is work, and sleeps while there is none. When the
// store is closed as well, it ends the session.
func (s *session) runTicker() {
	var ticker pipeTicker
	for s.awaitWork() {
		ticker.wait()
		s.tick()
	}
	ticker.close()
	s.workers.Wait()
	s.backend.Close()
}

func (s *session) awaitWork() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for {
		for _, p := range s.pipelines {
			if p.busy() || p.connecting() && !s.closed() {
				return true
			}
		}
		if s.closed() {
			s.end()
			return false
		}
		s.hasWork.Wait()
		s.clock.wake()
	}
}

func (s *session) end() {
	for _, p := range s.pipelines {
		for len(p.connections) > 0 {
			p.drop(p.connections[0], ErrDown)
		}
	}
	s.session, s.ended = nil, true
}

func (s *session) tick() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.clock.tick()
	for _, p := range s.pipelines {
		p.tick(s.clock.now())
	}
}
