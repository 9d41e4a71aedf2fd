package e2e

import (
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// startBackend returns the directive that leads to it.
func startBackend(t *testing.T, handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return "reverse_proxy " + server.Listener.Addr().String() + "\n"
}

// completion streams a reply of 2,000 tokens.
func completion(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "text/event-stream")
	_, _ = io.WriteString(w, `data: {"choices": [{"delta": {"content": "Hi"}}]}`+"\n\n"+`data: {"usage": {"total_tokens": 2000}}`+"\n\ndata: [DONE]\n\n")
}

func (n *node) refusals(zone string) float64 {
	return n.metric(`decisions_total{decision="refused",zone="` + zone + `"}`)
}

func TestOpenAIsClientRetriesAShortWaitAndGivesUpOnADays(t *testing.T) {
	t.Parallel()
	client := filepath.Join(t.TempDir(), "client")
	if output, err := exec.Command("go", "build", "-C", "openai", "-o", client).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	n := startCaddy(t, "sliding_ratelimit 2000/1d {\nzone tokens\nkey {body.model}\nplan {body.model} {\nquick 2000/3s\n}\ncost_body llm\nresponse openai\n}\n"+startBackend(t, completion))
	ask := func(model string) string {
		output, err := exec.Command(client, n.url+"/v1", model).CombinedOutput()
		if err != nil {
			t.Fatalf("%v: %s", err, output)
		}
		return string(output)
	}
	spend := func(model string) { send(n.client, http.MethodPost, n.url, `{"model": "`+model+`"}`) }

	spend("slow")
	contains(t, ask("slow"), "429 rate_limit_exceeded Rate limit reached. Try again in 86")
	if refusals := n.refusals("tokens"); refusals != 1 {
		t.Errorf("it was refused %v times", refusals)
	}
	// On a slow machine the window can pass before the client is first refused.
	n.await("the client to be refused once", func() bool {
		spend("quick")
		before := n.refusals("tokens")
		contains(t, ask("quick"), "2000 tokens <nil>")
		return n.refusals("tokens") == before+1
	})
}

func TestGRPCsClientSeesItsOwnCodes(t *testing.T) {
	t.Parallel()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer()
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)

	for options, want := range map[string]codes.Code{"": codes.ResourceExhausted, "on_error deny\nredis " + testserver.Address(testserver.Port(t)): codes.Unavailable} {
		n := startCaddy(t, "sliding_ratelimit 1/1h {\nzone api\n"+options+"\n}\nreverse_proxy h2c://"+listener.Addr().String())
		conn, err := grpc.NewClient("passthrough:"+strings.TrimPrefix(n.url, "http://"), grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
		if err != nil {
			t.Fatal(err)
		}
		check := func() *status.Status {
			_, err := grpc_health_v1.NewHealthClient(conn).Check(t.Context(), new(grpc_health_v1.HealthCheckRequest))
			return status.Convert(err)
		}
		if first := check(); first.Code() != map[bool]codes.Code{true: codes.OK, false: want}[options == ""] {
			t.Errorf("the first call got %v", first)
		}
		if second := check(); second.Code() != want || !strings.HasPrefix(second.Message(), "Try again in ") {
			t.Errorf("got %v; want %v", second, want)
		}
		_ = conn.Close()
	}
}
