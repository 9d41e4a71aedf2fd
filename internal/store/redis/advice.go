package redis

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	goredis "github.com/redis/go-redis/v9"
)

// adviseInBackground asks the server about itself, as soon as it answers, and
// warns of settings that endanger the counts.
func (b *backend) adviseInBackground() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	if b.Warn == nil {
		return cancel
	}
	go func() {
		for !b.advise(ctx) {
			select {
			case <-ctx.Done():
				return
			case <-time.After(2 * time.Second):
			}
		}
	}()
	return cancel
}

func (b *backend) advise(ctx context.Context) (answered bool) {
	ctx, cancel := context.WithTimeout(ctx, b.Timeout)
	defer cancel()
	info, err := b.client.Info(ctx).Result()
	if err != nil {
		// INFO is optional: a user without the right to it just gets no advice.
		_, refused := errors.AsType[goredis.Error](err)
		return refused && !goredis.IsAuthError(err) && !goredis.IsLoadingError(err)
	}
	for line := range strings.Lines(info) {
		switch name, value, _ := strings.Cut(strings.TrimSpace(line), ":"); {
		case name == "maxmemory_policy" && value != "noeviction":
			b.Warn(fmt.Sprintf("the server's eviction policy %s can drop counts silently when memory is short; set maxmemory-policy noeviction", value))
		case name == "cluster_enabled" && value == "1" && !b.Cluster:
			b.Warn("the server is a Cluster node but the config does not say so; add cluster to the redis block")
		}
	}
	return true
}

// LogTo sends go-redis's own messages to log instead of standard error. It
// affects every user of go-redis in the process.
func LogTo(log func(message string)) { goredis.SetLogger(logger(log)) }

type logger func(message string)

func (log logger) Printf(_ context.Context, format string, args ...any) {
	log(fmt.Sprintf(format, args...))
}
