package testserver

import (
	"bytes"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// Relay stands between a client and a real server, as a network and a DNS name
// would. It can be slow, lose a reply, and lead somewhere else.
type Relay struct {
	Address string

	target      atomic.Pointer[string]
	oneWay      atomic.Int64 // nanoseconds
	perByte     atomic.Int64 // nanoseconds, towards the server
	connections atomic.Int64
	requests    atomic.Int64
	lastRequest atomic.Pointer[string]

	trigger atomic.Pointer[[]byte]
	toGo    atomic.Int64
	hold    atomic.Pointer[func(request []byte)]

	work struct {
		sync.Mutex
		text []byte
		each time.Duration
	}
}

// StartRelay forwards connections to target.
func StartRelay(t T, target string) *Relay {
	t.Helper()
	r := new(Relay)
	r.LeadTo(target)
	r.Address = listen(t, r.serve)
	return r
}

// listen hands each connection to serve until the test ends, and returns the address.
func listen(t T, serve func(client net.Conn)) string {
	t.Helper()
	address := Address(Port(t))
	listener, err := net.Listen("tcp", address)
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
			go serve(client)
		}
	}()
	return address
}

// LeadTo sends new connections to target. Open ones stay where they are.
func (r *Relay) LeadTo(target string) { r.target.Store(&target) }

// SetRoundTrip puts the server at a distance. Connecting takes a round trip too.
func (r *Relay) SetRoundTrip(d time.Duration) { r.oneWay.Store(int64(d / 2)) }

// Throttle lets each connection send the server only so many bytes a second.
func (r *Relay) Throttle(bytesASecond int64) { r.perByte.Store(int64(time.Second) / bytesASecond) }

// SlowDown makes the server seem to spend so long on each request that contains text,
// one at a time over all connections.
func (r *Relay) SlowDown(text string, each time.Duration) {
	r.work.Lock()
	defer r.work.Unlock()
	r.work.text, r.work.each = []byte(text), each
}

func (r *Relay) awaitWork(data []byte) {
	r.work.Lock()
	defer r.work.Unlock()
	if r.work.each > 0 {
		time.Sleep(time.Duration(bytes.Count(data, r.work.text)) * r.work.each)
	}
}

// Connections returns how many connections the relay has accepted.
func (r *Relay) Connections() int64 { return r.connections.Load() }

// Requests returns how many times clients have sent something.
func (r *Relay) Requests() int64 { return r.requests.Load() }

// LastRequest returns the start of what a client sent last.
func (r *Relay) LastRequest() string {
	if request := r.lastRequest.Load(); request != nil {
		return *request
	}
	return ""
}

// CutReplyTo delivers the nth request from now that contains text, waits until the
// server answers it, and then drops the connection instead of that answer.
func (r *Relay) CutReplyTo(text string, n int) {
	r.toGo.Store(int64(n))
	trigger := []byte(text)
	r.trigger.Store(&trigger)
}

// HoldBack keeps the requests that contain text from the server, until release is called.
func (r *Relay) HoldBack(text string) (release func()) {
	released := make(chan struct{})
	r.hold.Store(new(func(data []byte) {
		if bytes.Contains(data, []byte(text)) {
			<-released
		}
	}))
	return func() { close(released) }
}

// Armed reports whether CutReplyTo is still waiting for its request.
func (r *Relay) Armed() bool { return r.toGo.Load() > 0 }

func (r *Relay) serve(client net.Conn) {
	r.connections.Add(1)
	time.Sleep(2 * time.Duration(r.oneWay.Load()))
	server, err := net.Dial("tcp", *r.target.Load())
	if err != nil {
		_ = client.Close()
		return
	}
	var cut atomic.Bool
	hangUp := sync.OnceFunc(func() { _, _ = client.Close(), server.Close() })
	go r.forward(server, client, hangUp, func([]byte) bool { return !cut.Load() })
	r.forward(client, server, hangUp, func(data []byte) bool {
		r.requests.Add(1)
		r.lastRequest.Store(new(string(data[:min(len(data), 500)])))
		if trigger := r.trigger.Load(); trigger != nil && bytes.Contains(data, *trigger) && r.toGo.Add(-1) == 0 {
			cut.Store(true)
		}
		if hold := r.hold.Load(); hold != nil {
			(*hold)(data)
		}
		r.awaitWork(data)
		time.Sleep(time.Duration(r.perByte.Load() * int64(len(data))))
		return true
	})
}

// forward copies what pass lets through. It reads on while earlier data is on
// its way, so distance adds latency and takes no bandwidth.
func (r *Relay) forward(from, to net.Conn, hangUp func(), pass func(data []byte) bool) {
	type packet struct {
		data    []byte
		arrives time.Time
	}
	wire := make(chan packet, 1024)
	defer close(wire)
	go func() {
		defer hangUp()
		for p := range wire {
			time.Sleep(time.Until(p.arrives))
			if _, err := to.Write(p.data); err != nil {
				hangUp()
			}
		}
	}()
	buf := make([]byte, 64<<10)
	for {
		n, err := from.Read(buf)
		if err != nil || !pass(buf[:n]) {
			return
		}
		wire <- packet{bytes.Clone(buf[:n]), time.Now().Add(time.Duration(r.oneWay.Load()))}
	}
}
