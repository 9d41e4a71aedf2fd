package testserver

import (
	"bufio"
	"io"
	"net"
	"strings"
	"sync"

	goredis "github.com/redis/go-redis/v9"
)

// KeepingKeys returns an address of this standalone server at which every script
// runs after KeepKeys. Each call returns the same address.
func (r *Redis) KeepingKeys() (address string) { return r.WithPrelude(KeepKeys) }

// WithPrelude returns an address of this standalone server at which every script
// runs after the given Lua. The address fails as the server does: it is silent
// while the server is frozen, and refuses connections while it is stopped.
func (r *Redis) WithPrelude(prelude string) (address string) {
	r.t.Helper()
	r.relays.Lock()
	defer r.relays.Unlock()
	if r.relays.byPrelude == nil {
		r.relays.byPrelude = map[string]*preludeRelay{}
	}
	if r.relays.byPrelude[prelude] == nil {
		relay := &preludeRelay{t: r.t, address: Address(Port(r.t)), server: r.Address, prelude: prelude}
		if r.running != nil {
			relay.start()
		}
		r.t.Cleanup(relay.stop)
		r.afterStart, r.afterStop = append(r.afterStart, relay.start), append(r.afterStop, relay.stop)
		r.relays.byPrelude[prelude] = relay
	}
	return r.relays.byPrelude[prelude].address
}

// preludeRelay rewrites the scripts on their way to a server. Replies pass unread.
type preludeRelay struct {
	t                        T
	address, server, prelude string
	hashes                   sync.Map // from a script's hash to its hash with the prelude

	mu       sync.Mutex
	listener net.Listener // nil while the server is stopped
	clients  map[net.Conn]bool
}

func (p *preludeRelay) start() {
	listener, err := net.Listen("tcp", p.address)
	if err != nil {
		p.t.Fatal(err)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.listener, p.clients = listener, map[net.Conn]bool{}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go p.serve(client)
		}
	}()
}

// stop closes every socket before it returns, as the server's exit does.
func (p *preludeRelay) stop() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.listener != nil {
		_ = p.listener.Close()
	}
	for client := range p.clients {
		_ = client.Close()
	}
	p.listener, p.clients = nil, nil
}

// track reports false if the server has stopped since the client connected.
func (p *preludeRelay) track(client net.Conn) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.listener != nil {
		p.clients[client] = true
	}
	return p.listener != nil
}

func (p *preludeRelay) serve(client net.Conn) {
	defer func() { _ = client.Close() }()
	if !p.track(client) {
		return
	}
	server, err := net.Dial("tcp", p.server)
	if err != nil {
		return
	}
	defer func() { _ = server.Close() }()
	go func() {
		_, _ = io.Copy(client, server)
		_ = client.Close()
	}()
	requests := bufio.NewReader(client)
	var pipeline []byte
	for {
		args, err := readCommand(requests)
		if err != nil {
			return
		}
		p.rewrite(args)
		if pipeline = appendReply(pipeline, args); requests.Buffered() > 0 {
			continue
		}
		if _, err := server.Write(pipeline); err != nil {
			return
		}
		pipeline = pipeline[:0]
	}
}

// rewrite leaves an unknown hash alone. The server then asks for the script.
func (p *preludeRelay) rewrite(args []any) {
	if len(args) < 2 {
		return
	}
	switch strings.ToLower(args[0].(string)) {
	case "eval", "eval_ro":
		source := args[1].(string)
		args[1] = p.prelude + source
		p.hashes.Store(goredis.NewScript(source).Hash(), goredis.NewScript(p.prelude+source).Hash())
	case "evalsha", "evalsha_ro":
		if hash, known := p.hashes.Load(args[1]); known {
			args[1] = hash
		}
	}
}
