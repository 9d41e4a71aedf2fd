package e2e

import (
	"bufio"
	"fmt"
	"maps"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

func TestGuessesAndTokensAreCountedAcrossNodes(t *testing.T) {
	forStores(t, "redis cluster sharded postgres", func(t *testing.T, s *server) {
		site := "sliding_ratelimit /login 5/10m {\nzone login\nkey {body.username}\nignore_case\ncount status 401\nreset_on 2xx\nban 1h 1d\n" + s.block(patient) + "\n}\n" +
			zoneAt("tokens", "5000/1h", "cost 100", "cost_body llm", s.block(patient)) +
			startBackend(t, func(w http.ResponseWriter, r *http.Request) {
				if r.URL.Path == "/tokens" {
					completion(w, r)
				} else if r.PostFormValue("password") != "right" {
					w.WriteHeader(http.StatusUnauthorized)
				}
			})
		nodes := []*node{startCaddy(t, site), startCaddy(t, site)}
		try := func(times int, password string, want map[int]int) {
			t.Helper()
			got := inParallel(times, times, func(i int) reply {
				name := []string{"ada", "+Ada", "%41DA"}[i%3]
				return send(nodes[i%2].client, http.MethodPost, nodes[i%2].url+"/login", "username="+name+"&password="+password,
					"Content-Type", "application/x-www-form-urlencoded", "X-Forwarded-For", fmt.Sprint("203.0.113.", i))
			})
			if !maps.Equal(got, want) {
				t.Errorf("with %s: got %v; want %v", password, got, want)
			}
		}
		try(4, "wrong", map[int]int{401: 4})
		try(20, "right", map[int]int{200: 20})
		try(60, "wrong", map[int]int{401: 5, 429: 55})
		contains(t, nodes[1].mustCLI("inspect", "login", "ADA"), "banned for another", "5 of 5")
		nodes[0].mustCLI("reset", "login", "Ada")

		for i, want := range []int{200, 200, 200, 429} {
			if got := send(nodes[i%2].client, http.MethodPost, nodes[i%2].url+"/tokens", "{}").status; got != want {
				t.Errorf("generation %d got %d; want %d", i, got, want)
			}
		}
		for _, n := range nodes {
			n.expectNoTrouble()
		}
	})
}

func TestABodyThatStallsIsCutOff(t *testing.T) {
	t.Parallel()
	n := startCaddy(t, "sliding_ratelimit 5/1m {\nkey {body.username}\n}")
	conn, err := net.Dial("tcp", testserver.Address(n.port))
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = conn.Close() }()
	_, _ = fmt.Fprint(conn, "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 12\r\n\r\nusername=")
	if line, _ := bufio.NewReader(conn).ReadString('\n'); !strings.Contains(line, " 408 ") {
		t.Errorf("got %q", line)
	}
}
