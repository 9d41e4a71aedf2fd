package telemetry

import (
	"go.uber.org/zap"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/printable"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
)

// This file reports what operators do. These lines are never throttled, and they avoid the words that
// fail2ban's filters match for refused and banned clients.

// OperatorBanned reports a ban of so many milliseconds.
func (r *Reporter) OperatorBanned(k key.Key, lasting int64, reason string) {
	r.changed("operator banned a key", "operator_banned", k, termFields(lasting, reason)...)
}

// Unbanned reports that a ban has been lifted.
func (r *Reporter) Unbanned(k key.Key) { r.changed("operator lifted a ban", "unbanned", k) }

// Granted reports a grant. One with no rates is unlimited.
func (r *Reporter) Granted(k key.Key, rates []algorithms.Window, lasting int64, reason string) {
	fields := []zap.Field{zap.Strings("rates", rate.FormatAll(rates)), zap.Bool("unlimited", len(rates) == 0)}
	r.changed("operator made a grant", "granted", k, append(fields, termFields(lasting, reason)...)...)
}

// Revoked reports the end of a grant.
func (r *Reporter) Revoked(k key.Key) { r.changed("operator revoked a grant", "revoked", k) }

// Reset reports a reset.
func (r *Reporter) Reset(k key.Key) { r.changed("operator reset a key", "reset", k) }

func termFields(lasting int64, reason string) []zap.Field {
	return []zap.Field{zap.Int64("for", headers.Seconds(lasting)), zap.String("reason", printable.Text(reason))}
}

func (r *Reporter) changed(message, event string, k key.Key, details ...zap.Field) {
	fields := []zap.Field{zap.String("zone", r.history.zone), zap.String("key", k.String())}
	r.out.announce(zap.InfoLevel, message, event, append(fields, details...)...)
}
