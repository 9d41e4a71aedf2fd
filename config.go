package slidingratelimit

import (
	"bytes"
	"encoding/json"
	"strconv"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/httplimit"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/setting"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// moduleName is the directive, the global option, and the last part of every module ID.
const moduleName = "sliding_ratelimit"

// Handler limits the rate of requests with sliding windows.
//
// One handler is one zone: a key, one or more windows, and a store. Limits live
// in config and only usage lives in the store, so counts survive a reload and a
// changed limit applies at once.
//
// It sets these placeholders, for the zone that refused the request or else the
// one with the least remaining:
//
// Placeholder | Value
// ------------|------
// `{http.sliding_ratelimit.zone}` | The zone's name
// `{http.sliding_ratelimit.decision}` | `allowed`, `refused` or `would_refuse`
// `{http.sliding_ratelimit.limit}` | The limit of its tightest window
// `{http.sliding_ratelimit.remaining}` | What is left of that limit
// `{http.sliding_ratelimit.reset}` | Seconds until the remaining quota next rises
// `{http.sliding_ratelimit.retry_after}` | Seconds until a refused request would pass
type Handler struct {
	// The name that identifies the counts across reloads and nodes: 1 to 64
	// letters, digits, _ or -. Handlers with one name share counts, and may
	// differ only in cost, max_body, headers, response, status and jitter.
	// It is required if a window, here or in a plan, is longer than a day, as
	// `calendar-month` is. The error then gives the derived name, which keeps any counts.
	// Default: a name derived from the matcher, key, algorithm and window sizes, so
	// that the counts start afresh when one of those changes.
	Zone string `json:"zone,omitempty"`

	// The total cost allowed in any span of `window`, from 0 to 10^12.
	Limit *int64 `json:"limit,omitempty"`

	// The window of `limit`, from 10ms to 366d; or `calendar-day`, `calendar-month`
	// or `concurrent`.
	Window Duration `json:"window,omitempty"`

	// More rates, 8 at most in all. A request must fit every one, and is
	// charged to all or none.
	Rates []Rate `json:"rates,omitempty"`

	// The placeholder that gives a request's own rates, such as
	// `500/1m 2000000/calendar-month`, or `unlimited`. They replace those of the plan
	// and the zone, which still apply if the value is empty or cannot be used.
	RateFrom string `json:"rate_from,omitempty"`

	// The IANA name of the time zone in which `calendar-day` and `calendar-month`
	// begin. Default: `UTC`.
	Timezone string `json:"timezone,omitempty"`

	// `log` is exact. `counter` is an estimate in constant memory, which a
	// crafted burst can take to almost twice the limit. Default: `log`.
	Algorithm string `json:"algorithm,omitempty"`

	// How many entries a log keeps for a key and window. With a larger limit,
	// times are rounded up to window / max_entries, so quota returns at most
	// that much late. Default: 10000.
	MaxEntries *int64 `json:"max_entries,omitempty"`

	// What requests are counted by: one or more placeholders, or `global` for one count for everyone.
	// `{body.name}` is a field of the request's JSON or form, here and in `plan` and `cost`. Default:
	// `{client_ip}`, or `global` with `fair`.
	Key string `json:"key,omitempty"`

	// Treats values as the same key if they differ only in letter case, Unicode form or the white space
	// around them. It is for backends that do the same.
	IgnoreCase bool `json:"ignore_case,omitempty"`

	// Does what `ignore_case` does, and also drops accents and invisible characters, as
	// the usual collations of MySQL and MariaDB do.
	IgnoreAccents bool `json:"ignore_accents,omitempty"`

	// The most bytes of a body that are read for a field, from 1 KiB to 64 MiB. A larger body gets 413.
	// With `max_wait`, up to this much of a waiting request's body is read ahead, to notice a client that
	// leaves. Default: 1 MiB.
	MaxBody *int64 `json:"max_body,omitempty"`

	// What to do when a value of the key is empty or unknown: count by client
	// address (`ip`), pass uncounted (`skip`), answer 400 (`reject`), or use one
	// common count (`shared`). Default: `ip`.
	OnMissingKey string `json:"on_missing_key,omitempty"`

	// How many leading bits of an IPv4 address make one client. Default: 32.
	IPv4Prefix *int64 `json:"ipv4_prefix,omitempty"`

	// How many leading bits of an IPv6 address make one client. Default: 64.
	IPv6Prefix *int64 `json:"ipv6_prefix,omitempty"`

	// Client addresses that pass uncounted: CIDR ranges, addresses, or
	// `private_ranges`.
	Exempt []string `json:"exempt,omitempty"`

	// The placeholder whose value picks one of `plans`. Any other value gets the
	// zone's own rates.
	Plan string `json:"plan,omitempty"`

	// The rates for each value of `plan`; 10,000 at most. A CIDR range or
	// `private_ranges` stands for any address in it, the narrowest first.
	Plans map[string]Plan `json:"plans,omitempty"`

	// What a request costs: a number, or a placeholder. A cost of 0 needs room
	// for 1 and charges nothing. A value that is not a whole number costs 1, with
	// a warning. Default: 1.
	Cost Cost `json:"cost,omitempty"`

	// The response header that states a request's true cost, which then replaces
	// `cost`, even past the limit.
	CostHeader string `json:"cost_header,omitempty"`

	// The JSON fields of the response that add up to a request's true cost, such as
	// `usage.credits`, or `llm` for the tokens that LLM servers report. They are read as the
	// response streams by, and replace `cost` when it ends, even past the limit.
	// Beside `llm`, other fields are for the replies that it does not know. With `llm`, a prompt
	// whose usage is not reported is estimated, and calls that generate nothing are free.
	CostBody []string `json:"cost_body,omitempty"`

	// Which requests use up quota: those that `passed`, all `attempts` including
	// refused ones, or those answered with a `status` in `count_status`.
	// Default: `passed`.
	Count string `json:"count,omitempty"`

	// The statuses that count. One digit is a class: 4 is any 4xx.
	CountStatus []int `json:"count_status,omitempty"`

	// With `count_status`, whether a request is charged before its status is known,
	// which keeps parallel guesses within the limit. If false, good requests are never
	// delayed and hanging up costs nothing, but bad requests that are already under
	// way can overshoot the limit. Default: true.
	Reserve *bool `json:"reserve,omitempty"`

	// With `count_status`, the statuses that clear a key's counted failures. One digit is
	// a class. A key is cleared at most once in its longest window. GET, HEAD and OPTIONS
	// clear nothing, and nor does a request without its key.
	ResetOn []int `json:"reset_on,omitempty"`

	// How long a key stays refused once it goes over, at the least. When counting
	// by status, a ban starts when a counted status leaves the key at its limit.
	// Charges that may yet be given back start none.
	Ban Duration `json:"ban,omitempty"`

	// The durations of a key's second and later bans, from the shortest; 7 at most. They apply when the
	// key is banned again within a week of its last ban's end. The last duration repeats.
	RepeatBans []Duration `json:"repeat_bans,omitempty"`

	// How long a request that does not fit may wait for room, up to 5m. A key's requests
	// wait in order, and are charged when they are admitted. One that cannot pass
	// in time is refused at once. Default: none waits, or 5s with `fair`.
	MaxWait Duration `json:"max_wait,omitempty"`

	// Admits waiting requests in a fair order: whoever has had least goes first. The value is either a
	// template like `key`, whose values share the capacity, or `visitors`, which tells browsers apart by a
	// cookie and prefers the oldest cookies. `key` then defaults to `global`, and `max_wait` to 5s.
	Fair string `json:"fair,omitempty"`

	// With a `fair` template, how large a value's share is: from 1 to 1000, or a placeholder. Default: 1.
	Weight Cost `json:"weight,omitempty"`

	// `observe` decides, counts and reports, but passes every request and sends
	// no headers. A placeholder observes when its value is `observe`.
	// Default: `enforce`.
	Mode string `json:"mode,omitempty"`

	// The response fields to send: any of `draft-12`, `draft-10`, `draft-6` and
	// `x-ratelimit`, or `off`. Retry-After is always sent.
	// A response that a shared cache may keep gets none. Default: `draft-10` and `draft-6`,
	// or `off` for a zone that counts by status and whose key reads the body.
	Headers []string `json:"headers,omitempty"`

	// How to refuse: with a `json` body, an RFC 9457 `problem`, an `html` page, the error of `openai`'s
	// API, or an `error` for the error routes. Default: `auto`, which is `error` if the error routes
	// handle the status. Otherwise a gRPC or Connect call gets its protocol's own error, a browser that
	// loads a page gets `html`, and any other request gets `json`.
	Response string `json:"response,omitempty"`

	// The status of a refusal, from 400 to 599. Default: 429.
	Status *int64 `json:"status,omitempty"`

	// Lengthens Retry-After at random by up to this share, from 0 to 1, so that
	// refused clients do not all return together. Default: 0.
	Jitter float64 `json:"jitter,omitempty"`

	// Shows keys in logs and the admin API as they are. By default only
	// addresses are, and other keys appear as fingerprints.
	ShowKeys bool `json:"show_keys,omitempty"`

	// Sizes and persists this node's memory store, which is also a shared store's fallback.
	Memory *Memory `json:"memory,omitempty"`

	// Shares the counts through Redis or Valkey.
	Redis *Redis `json:"redis,omitempty"`

	// Shares the counts through PostgreSQL.
	Postgres *Postgres `json:"postgres,omitempty"`

	// What to do while a shared store fails: limit on each node in memory
	// (`local`), pass without headers (`allow`), or answer 503 (`deny`).
	// What passes meanwhile is written back to the windows of an hour or more.
	// Default: `local`.
	OnError string `json:"on_error,omitempty"`

	// Takes a busy key's quota from the shared store in blocks, and spends them in
	// memory, so that few requests wait for the store. The limit still holds, but quota
	// can return up to a second late. It does not go with `ban`, `cost_header`, `cost_body`,
	// a concurrent rate, or a `count` other than `passed`. Without a shared store it
	// does nothing.
	Lease bool `json:"lease,omitempty"`

	handler *httplimit.Handler
}

// Rate is a limit and its window.
type Rate struct {
	// The total cost allowed in any span of `window`, from 0 to 10^12.
	Limit *int64 `json:"limit"`

	// From 10ms to 366d. `calendar-day` and `calendar-month` do not slide, but begin anew
	// at midnight or on the 1st. With `concurrent`, the limit is on the key's requests that
	// are running, from their admission until their responses end, whatever they cost.
	Window Duration `json:"window"`
}

// Plan is the rates of some clients. Plans share usage of equal window sizes,
// so a client that changes plan keeps what it has used.
type Plan struct {
	// The plan's rates; 8 at most.
	Rates []Rate `json:"rates,omitempty"`

	// Counts nothing and sends no headers.
	Unlimited bool `json:"unlimited,omitempty"`
}

// storeBlock is the block of a shared store. Each has a file of its own.
type storeBlock interface {
	// check returns a copy with the defaults filled in. It reads nothing from the host.
	check(*setting.Checker) storeBlock

	// prepare expands a checked block for this host, and touches no network. The
	// description holds no secrets.
	prepare(host *setting.Host) (description string, open func() *shared.Store)
}

// storeBlocks returns the handler's shared stores, by their options' names.
func (h *Handler) storeBlocks() map[string]storeBlock {
	blocks := map[string]storeBlock{}
	if h.Redis != nil {
		blocks["redis"] = h.Redis
	}
	if h.Postgres != nil {
		blocks["postgres"] = h.Postgres
	}
	return blocks
}

// Duration is text with a unit, such as "250ms", "1m" or "30d". Unlike Caddy's
// own durations it refuses a bare number, which would mean nanoseconds.
type Duration string

// UnmarshalJSON keeps a number as its text, for Provision to refuse by name.
func (d *Duration) UnmarshalJSON(data []byte) error { return unmarshalText(data, (*string)(d)) }

// Cost is a whole number, or a string that holds one placeholder.
type Cost string

// UnmarshalJSON reads a number or a string.
func (c *Cost) UnmarshalJSON(data []byte) error { return unmarshalText(data, (*string)(c)) }

// MarshalJSON writes a number as a number.
func (c Cost) MarshalJSON() ([]byte, error) {
	if n, err := strconv.ParseUint(string(c), 10, 64); err == nil {
		return json.Marshal(n)
	}
	return json.Marshal(string(c))
}

func unmarshalText(data []byte, text *string) error {
	if bytes.HasPrefix(data, []byte(`"`)) || string(data) == "null" {
		return json.Unmarshal(data, text)
	}
	*text = string(data)
	return nil
}
