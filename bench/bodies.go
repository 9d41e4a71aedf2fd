package main

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// upstream stands where a proxy would, in this process, and answers as the benchmark has told it to.
type upstream struct{}

var upstreamReply atomic.Pointer[http.HandlerFunc]

func init() {
	caddy.RegisterModule(upstream{})
	httpcaddyfile.RegisterHandlerDirective("upstream", func(httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) { return upstream{}, nil })
}

func (upstream) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.upstream", New: func() caddy.Module { return new(upstream) }}
}

func (upstream) ServeHTTP(w http.ResponseWriter, r *http.Request, _ caddyhttp.Handler) error {
	(*upstreamReply.Load())(w, r)
	return nil
}

// flushCounter is a response that goes nowhere, and counts how often it is flushed.
type flushCounter struct {
	discard
	status, flushes int
}

func (c *flushCounter) WriteHeader(status int) { c.status = status }
func (c *flushCounter) Flush()                 { c.flushes++ }

// bodiesSuite calls Caddy's server in this process, with no network between.
func bodiesSuite(s *session) {
	site := func(zone, options string) string {
		return "route {\nsliding_ratelimit 1000000000000/1s {\nzone " + zone + "\nalgorithm counter\n" + options + "\n}\nupstream\n}"
	}
	servers := s.loadSites([]string{site("header", "key {header.X-Key}"), site("body", "key {body.model}"), site("tokens", "cost_body llm")})
	bodiesAsKeys(servers[0], servers[1])
	meteredStreams(s, servers[0], servers[2])
	largeBodies(s, servers[1], servers[2])
}

func answerWith(reply http.HandlerFunc) { upstreamReply.Store(&reply) }

func serve(server *caddyhttp.Server, body io.Reader, encoding ...string) *flushCounter {
	r, w := httptest.NewRequest(http.MethodPost, "/", body), &flushCounter{discard: discard{http.Header{}}}
	r.Header = http.Header{"Content-Type": {"application/json"}, "X-Key": {"key"}, "Content-Encoding": encoding}
	server.ServeHTTP(w, r)
	return w
}

func bodiesAsKeys(byHeader, byBody *caddyhttp.Server) {
	const requests = 20_000
	answerWith(func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) })
	heading("A JSON body of 1 KB as the key", "Body", "µs added", "Time ÷ a header as the key")
	for _, c := range [][2]string{{"Chat messages", "Tell me more about that."}, {"With = and &, so read as a form too", "Is a=b & c=d, or not so?"}} {
		body := `{"messages": [` + strings.Repeat(`{"role": "user", "content": "`+c[1]+`"}, `, 17) + `{}], "stream": true, "model": "large"}`
		var micros [2]series
		interleave(2, func(i int) {
			began := time.Now()
			for range requests {
				serve([]*caddyhttp.Server{byHeader, byBody}[i], strings.NewReader(body))
			}
			micros[i] = append(micros[i], microsEach(time.Since(began), requests))
		})
		added := make(series, *rounds)
		for i := range added {
			added[i] = micros[1][i] - micros[0][i]
		}
		row(fmt.Sprintf("%s, %d bytes", c[0], len(body)), added.spread(1), micros[1].over(micros[0]).spread(2))
	}
}

func meteredStreams(s *session, plain, metered *caddyhttp.Server) {
	const bytesARound = 50 << 20
	heading("An event stream through cost_body", "Events", "MB/s", "Without cost_body", "Flushes an event")
	for _, c := range [][2]string{
		{"OpenAI's", `data: {"id":"chatcmpl-B9MHDbslfkBeAs8l4bebGdFOJ6PeG","object":"chat.completion.chunk","created":1741570283,"model":"large-2026-08-06",` +
			`"system_fingerprint":"fp_fc9f1d7035","choices":[{"index":0,"delta":{"content":" word"},"logprobs":null,"finish_reason":null}],"usage":null}`},
		{"Anthropic's", "event: content_block_delta\n" + `data: {"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":" word"}}`},
	} {
		event := []byte(c[1] + "\n\n")
		events := bytesARound / len(event)
		answerWith(func(w http.ResponseWriter, _ *http.Request) {
			flusher := http.NewResponseController(w)
			for range events {
				_, _ = w.Write(event)
				s.check(flusher.Flush())
			}
		})
		var speed [2]series
		var flushes int
		interleave(2, func(i int) {
			began := time.Now()
			w := serve([]*caddyhttp.Server{plain, metered}[i], nil)
			speed[i] = append(speed[i], bytesARound/1e6/time.Since(began).Seconds())
			if i == 1 {
				flushes = w.flushes
			}
		})
		row(fmt.Sprintf("%s, %d bytes", c[0], len(event)), speed[1].spread(0), speed[0].spread(0), fmt.Sprint(float64(flushes)/float64(events)))
	}
}

func largeBodies(s *session, byBody, metered *caddyhttp.Server) {
	text := bytes.Repeat([]byte("a"), 100e6)
	reply := func(head, tail string) {
		answerWith(func(w http.ResponseWriter, _ *http.Request) {
			_, _ = io.WriteString(w, head)
			for part := range slices.Chunk(text, 32<<10) {
				_, _ = w.Write(part)
			}
			_, _ = io.WriteString(w, tail)
		})
		serve(metered, nil)
	}
	upload := func(body io.Reader) {
		if status := serve(byBody, body).status; status != http.StatusRequestEntityTooLarge {
			s.Fatalf("the upload got %d", status)
		}
	}
	asJSON := func() io.Reader {
		return io.MultiReader(strings.NewReader(`{"prompt": "`), bytes.NewReader(text), strings.NewReader(`"}`))
	}
	var compressed bytes.Buffer
	compressor := gzip.NewWriter(&compressed)
	_, err := io.Copy(compressor, asJSON())
	s.check(errors.Join(err, compressor.Close()))
	prompt := func(gzipped []byte) {
		answerWith(func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) })
		if gzipped == nil {
			serve(metered, asJSON())
		} else {
			serve(metered, bytes.NewReader(gzipped), "gzip")
		}
	}
	heading("Bodies of 100 MB", "Case", "KiB allocated in all")
	for _, c := range []struct {
		name string
		run  func()
	}{
		{"A JSON reply", func() { reply(`{"text": "`, `", "usage": {"total_tokens": 7}}`) }},
		{"One event", func() { reply(`data: {"text": "`, `", "usage": {"total_tokens": 7}}`+"\n\n") }},
		{"A prompt", func() { prompt(nil) }},
		{"A prompt in gzip", func() { prompt(compressed.Bytes()) }},
		{"An upload that states its length", func() { upload(bytes.NewReader(text)) }},
		{"An upload that does not", func() { upload(io.MultiReader(bytes.NewReader(text))) }},
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		c.run()
		runtime.ReadMemStats(&after)
		row(c.name, fmt.Sprint((after.TotalAlloc-before.TotalAlloc)>>10))
	}
}
