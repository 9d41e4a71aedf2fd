package integration

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
)

func TestAWaiterWithABodyIsSeenToLeave(t *testing.T) {
	f := newFixture(t)
	b := f.slowBackend()
	echo := f.Backend(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		_, _ = w.Write(body)
	})
	f.Load(zoneOf("api", "1/concurrent 9/1m", "key global", "max_wait 1m") + "handle /echo {\n" + echo + "\n}\n" + b.proxy)
	finish := b.hold(1, "/?hold")
	body := strings.Repeat("body", 16<<10)
	var conns []net.Conn
	for i := range 2 {
		conn, err := net.Dial("tcp", f.Address)
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = conn.Close() }()
		_, _ = fmt.Fprintf(conn, "POST /echo HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s", len(body), body)
		conns = append(conns, conn)
		f.awaitWaiters("api", i+1)
	}
	_ = conns[0].Close()
	f.awaitWaiters("api", 1)
	finish()
	reply, _ := io.ReadAll(conns[1])
	if head, got, _ := strings.Cut(string(reply), "\r\n\r\n"); got != body || !strings.Contains(head, "Ratelimit-Remaining: 7") {
		t.Errorf("got %d bytes after %s", len(got), head)
	}
}

func TestAWaiterWithASlowBodyGoesOnWhenItIsAdmitted(t *testing.T) {
	f := newFixture(t)
	b := f.slowBackend()
	f.Load(zoneOf("api", "1/concurrent", "key global", "max_wait 1m") + b.proxy)
	finish := b.hold(1, "/?hold")
	conn, err := net.Dial("tcp", f.Address)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = conn.Close() }()
	_, _ = io.WriteString(conn, "POST /?hold=slow HTTP/1.0\r\nContent-Length: 10\r\n\r\nhalf")
	f.awaitWaiters("api", 1)
	finish()
	equal(t, "the next at the backend", b.next().id, "slow")
}
