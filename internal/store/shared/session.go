package shared

import (
	"maps"
	"sync"
	"time"
)

// session is an open backend, its lanes, and the clock of their deadlines.
type session struct {
	*Store
	backend Backend
	lanes   map[string]*lane
	clock   calmClock
	stirred sync.Cond // there is work, or the store is closed
	dials   int       // how many connections have been begun
	ended   bool
	workers sync.WaitGroup
}

// openSession needs the store's lock.
func (s *Store) openSession() *session {
	if s.session == nil {
		s.session = &session{Store: s, backend: s.open(s.audience.advice), lanes: map[string]*lane{}, clock: calmClock{lastBeat: time.Now()}}
		s.session.stirred.L = &s.mu
		s.sessions.Go(s.session.keepTime)
	}
	return s.session
}

func (s *session) lane(name string) *lane {
	if l := s.lanes[name]; l != nil {
		return l
	}
	// A new server often stands in for one that has left.
	maps.DeleteFunc(s.lanes, func(name string, l *lane) bool {
		gone := !l.busy() && !l.connecting() && s.backend.Connections(name) == 0
		if gone {
			l.hangUp(ErrDown)
		}
		return gone
	})
	s.lanes[name] = newLane(s, name)
	return s.lanes[name]
}

// keepTime beats while there is work, and sleeps while there is none. When the
// store is closed as well, it ends the session.
func (s *session) keepTime() {
	var pulse pulse
	for s.awaitWork() {
		pulse.wait()
		s.beat()
	}
	pulse.close()
	s.workers.Wait()
	s.backend.Close()
}

func (s *session) awaitWork() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for {
		for _, l := range s.lanes {
			if l.busy() || l.connecting() && !s.closed() {
				return true
			}
		}
		if s.closed() {
			s.end()
			return false
		}
		s.stirred.Wait()
		s.clock.wake()
	}
}

func (s *session) end() {
	for _, l := range s.lanes {
		for len(l.connections) > 0 {
			l.drop(l.connections[0], ErrDown)
		}
	}
	s.session, s.ended = nil, true
}

func (s *session) beat() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.clock.beat()
	for _, l := range s.lanes {
		l.beat(s.clock.now())
	}
}
