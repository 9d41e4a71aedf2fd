package testcaddy

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
)

// eventRecorder is an event handler that a config can name.
type eventRecorder struct{}

var recordedEvents = make(chan string, 100)

func init() { caddy.RegisterModule(eventRecorder{}) }

func (eventRecorder) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "events.handlers.record", New: func() caddy.Module { return new(eventRecorder) }}
}

func (eventRecorder) Handle(_ context.Context, e caddy.Event) error {
	if strings.HasPrefix(e.Name(), "sliding_ratelimit") {
		recordedEvents <- fmt.Sprint(e.Name(), " ", e.Data)
	}
	return nil
}

// WithEventRecorder makes a config send the module's events to NextEvent.
func WithEventRecorder(config []byte) []byte {
	return bytes.Replace(config, []byte(`"apps":{`), []byte(`"apps":{"events":{"subscriptions":[{"handlers":[{"handler":"record"}]}]},`), 1)
}

// NextEvent waits for an event, and returns its name and data.
func NextEvent() string {
	select {
	case event := <-recordedEvents:
		return event
	case <-time.After(30 * time.Second):
		return "no event"
	}
}
