package shared

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Scan implements store.Scanner. It has connections of its own, one server after another,
// so no request queues behind it, and its failure says nothing about the store's health.
func (s *Store) Scan(ctx context.Context, limits *store.Limits, step store.Step) error {
	// This has a Cluster's servers found, and fails at once if the store is down.
	if err := s.Do(&store.Op{Kind: store.Survey, Limits: limits}, new(store.Result)); err != nil {
		return err
	}
	backend := s.backendToProbe()
	if backend == nil {
		return errors.New("the config was unloaded")
	}
	pipelines := slices.Sorted(maps.Keys(backend.Shards()))
	for i, pipeline := range pipelines {
		err := s.scanPipeline(ctx, backend, pipeline, limits, func(found []store.Found, done float64) {
			step(found, (float64(i)+done)/float64(len(pipelines)))
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *Store) scanPipeline(ctx context.Context, backend Backend, pipeline string, limits *store.Limits, step store.Step) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	overdue := time.AfterFunc(s.connectTimeout(), func() { cancel(fmt.Errorf("no answer within %s", s.connectTimeout())) })
	defer overdue.Stop()

	conn, err := backend.Connect(ctx, pipeline)
	if err == nil {
		defer conn.Close()
		err = conn.Scan(ctx, limits, func(found []store.Found, done float64) {
			step(found, done)
			overdue.Reset(s.connectTimeout())
		})
	}
	if err != nil {
		return cmp.Or(context.Cause(ctx), err) // the backend only saw its connection close
	}
	return nil
}
