package slidingratelimit

import (
	"context"
	"errors"
	"io/fs"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/certmagic"
	"go.uber.org/zap"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/clock"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/visitor"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/zone"
)

// This file stores the secret behind the cookies of fair visitors.

type visitorKeysID struct{}

// secretFor returns the config's one secret, which is then kept in the zone's shared store too.
func (a *app) secretFor(ctx caddy.Context, z *zone.Zone) *visitor.Secret {
	if a.secret == nil {
		now := clock.Node()
		a.secret = &visitor.Secret{
			Now:    func() time.Time { return time.UnixMilli(now() + clock.OffsetAt(now())) },
			Places: []visitor.Place{&secretInStorage{storage: ctx.Storage(), logger: a.out.Logger}},
			Known:  keep(a, visitorKeysID{}, func() *visitor.Keys { return new(visitor.Keys) }, nil),
		}
	}
	if z.IsShared() {
		a.secret.Places = append(a.secret.Places, secretInStore{z})
	}
	return a.secret
}

type secretInStorage struct {
	storage certmagic.Storage
	logger  *zap.Logger
	warned  sync.Once
}

const secretPath, storageTimeout = moduleName + "/visitor_secret", 2 * time.Second

func (s *secretInStorage) Load() (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), storageTimeout)
	defer cancel()
	text, err := s.storage.Load(ctx, secretPath)
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return string(text), s.warnOf(err)
}

func (s *secretInStorage) Store(text string) error {
	ctx, cancel := context.WithTimeout(context.Background(), storageTimeout)
	defer cancel()
	return s.warnOf(s.storage.Store(ctx, secretPath, []byte(text)))
}

func (s *secretInStorage) warnOf(err error) error {
	if err != nil {
		s.warned.Do(func() {
			s.logger.Warn("Caddy's storage cannot keep the secret of fair visitors, so a restart may make strangers of them", zap.String("error", err.Error()))
		})
	}
	return err
}

type secretInStore struct{ *zone.Zone }

const secretName = "secret"

func (s secretInStore) Load() (string, error) {
	found, err := s.Limiter.Remote().Metadata(s.Limits(), store.MetadataOp{Names: []string{secretName}})
	if err != nil {
		return "", err
	}
	return found.Texts[0], nil
}

func (s secretInStore) Store(text string) error {
	_, err := s.Limiter.Remote().Metadata(s.Limits(), store.MetadataOp{Names: []string{secretName}, Writes: []store.Write{{Text: text, Life: algorithms.MaxSize}}})
	return err
}
