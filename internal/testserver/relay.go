package testserver

import (
	"bytes"
	"net"
	"sync"
	"sync/atomic"
)

// Relay stands between a client and a real server, and can lose a reply.
type Relay struct {
	Address string
	trigger atomic.Pointer[[]byte]
	toGo    atomic.Int64
}

// StartRelay forwards connections to target.
func StartRelay(t T, target string) *Relay {
	t.Helper()
	r := &Relay{Address: Address(Port(t))}
	listener, err := net.Listen("tcp", r.Address)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go r.serve(client, target)
		}
	}()
	return r
}

// CutReplyTo delivers the nth request from now that contains text, waits until the
// server answers it, and then drops the connection instead of that answer.
func (r *Relay) CutReplyTo(text string, n int) {
	r.toGo.Store(int64(n))
	trigger := []byte(text)
	r.trigger.Store(&trigger)
}

// Armed reports whether CutReplyTo is still waiting for its request.
func (r *Relay) Armed() bool { return r.toGo.Load() > 0 }

func (r *Relay) serve(client net.Conn, target string) {
	server, err := net.Dial("tcp", target)
	if err != nil {
		_ = client.Close()
		return
	}
	var cut atomic.Bool
	hangUp := sync.OnceFunc(func() { _, _ = client.Close(), server.Close() })
	forward := func(from, to net.Conn, pass func(data []byte) bool) {
		defer hangUp()
		buf := make([]byte, 64<<10)
		for {
			n, err := from.Read(buf)
			if err != nil || !pass(buf[:n]) {
				return
			}
			if _, err := to.Write(buf[:n]); err != nil {
				return
			}
		}
	}
	go forward(server, client, func([]byte) bool { return !cut.Load() })
	forward(client, server, func(data []byte) bool {
		if trigger := r.trigger.Load(); trigger != nil && bytes.Contains(data, *trigger) && r.toGo.Add(-1) == 0 {
			cut.Store(true)
		}
		return true
	})
}
