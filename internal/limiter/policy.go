package limiter

import (
	"net/netip"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/ban"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/queue"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Count says which requests use up quota.
type Count string

// The choices of count.
const (
	CountPassed   Count = "passed"
	CountAttempts Count = "attempts"
	CountStatus   Count = "status"
)

// Policy is how one config has a zone count.
type Policy struct {
	Count Count

	// NoReserve charges a request only once its status is known to count.
	NoReserve bool

	// LateCosts is whether a response may state its request's true cost.
	LateCosts bool

	// Lease spends blocks of a shared store's quota in memory. It is only for a zone that
	// counts the requests that pass, with no late costs, no ban and no slots.
	Lease bool

	// MaxWait is how many milliseconds a request may wait for room; 0 for not at all.
	MaxWait int64
	Guard   queue.Guard

	Bans     ban.Durations
	MaxBytes int64 // of all that the node keeps for the zone
	OnError  backend.OnError
}

// Settles reports whether a request's charge depends on its response.
func (p *Policy) Settles() bool { return p.Count == CountStatus || p.LateCosts }

// Queues reports whether any request may wait. A zone that counts by status charges first
// and refunds later, so parallel requests can fill its limit with charges that all come back.
func (p *Policy) Queues() bool { return p.MaxWait > 0 || p.Count == CountStatus && !p.NoReserve }

// HasBans reports whether the zone bans keys by itself.
func (p *Policy) HasBans() bool { return len(p.Bans) > 0 }

// Request is what a limiter is asked.
type Request struct {
	Key    store.Key
	Limits *store.Limits // of the request's plan

	// Address is the address that Key stands for, or the zero Prefix. A ban keeps it.
	Address netip.Prefix

	// Client is the address that the request comes from. It may lie in a banned range.
	Client netip.Addr

	// Cost is at most algorithms.MaxUsage. A cost of 0 is decided as 1.
	Cost int64

	// Paid is what the same request has been charged already, beside Cost.
	Paid int64

	// Unlimited requests are limited by operators' bans and grants alone. Their Limits are the zone's own.
	Unlimited bool

	// Observing requests are never kept waiting.
	Observing bool

	// Refundable is whether a later zone may refuse some of this zone's requests, which then
	// get their charges back. Last is whether no later zone is expected to see this request.
	Refundable, Last bool

	// NoSlot requests take no slot, as when they already hold one in this zone.
	NoSlot bool

	// Flow is nil unless the request is to wait in the fair order.
	Flow *Flow

	// OnWait, unless it is nil, is called before the request begins to wait.
	OnWait func()
}

// need is the room that the request must find.
func (r *Request) need() int64 { return max(r.Cost, 1) }

func (r *Request) takesSlot() bool { return r.Limits.HasSlots && !r.NoSlot }
