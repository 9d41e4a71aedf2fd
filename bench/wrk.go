package main

import (
	"fmt"
	"os/exec"
	"strings"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

const wrkScript = `
local requests, turn, began = {}, 0, os.time()
function init(args)
  for key = 1, tonumber(args[1]) do
    requests[key] = wrk.format(nil, nil, { ["X-Key"] = "key-" .. key, ["X-Rates"] = args[2], Cookie = wrk.headers.Cookie })
  end
end
function request()
  if #requests == 0 then
    turn = turn + 1
    return wrk.format(nil, "/" .. turn, { ["X-Key"] = began .. "-" .. turn })
  end
  turn = turn % #requests + 1
  return requests[turn]
end
function done(run, latency)
  local e = run.errors
  print("RESULT", run.requests, run.duration, latency:percentile(50), latency:percentile(99), e.status, e.connect + e.read + e.write + e.timeout)
end
`

// newKeys, as the number of keys, gives each request one of its own, and a path.
const newKeys = 0

// load is a shape of traffic.
type load struct {
	connections, keys int
	refused           bool // whether its requests are meant to be refused
	cookie            string
}

type wrkResult struct {
	requests            int64
	perSecond, p50, p99 float64 // latencies in microseconds
}

type wrk struct {
	*session
	program, script string
	rates           []string // at most one value of X-Rates
}

func newWrk(s *session) wrk {
	return wrk{session: s, program: testserver.Program(s, "WRK", "wrk"), script: s.file("load.lua", wrkScript)}
}

// run stops the benchmark if the answers are not those that the load is meant to get.
func (w wrk) run(name, address string, l load, duration time.Duration) (r wrkResult) {
	args := []string{"-t1", fmt.Sprint("-c", l.connections), fmt.Sprint("-d", int(duration.Seconds())), "-s", w.script, "http://" + address + "/", "--", fmt.Sprint(l.keys)}
	if l.cookie != "" {
		args = append([]string{"-H", "Cookie: " + l.cookie}, args...)
	}
	output, err := exec.Command(w.program, append(args, w.rates...)...).Output()
	w.check(err)
	_, result, _ := strings.Cut(string(output), "RESULT")
	var micros, refused, failed int64
	_, err = fmt.Sscan(result, &r.requests, &micros, &r.p50, &r.p99, &refused, &failed)
	w.check(err)
	if failed > 0 || !l.refused && refused > 0 || l.refused && refused < r.requests*99/100 {
		w.Fatalf("%s: of %d requests, %d were refused and %d failed", name, r.requests, refused, failed)
	}
	r.perSecond = float64(r.requests) * 1e6 / float64(micros)
	return r
}
