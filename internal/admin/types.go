package admin

import (
	"encoding/json"
	"errors"
)

// These types are the API's JSON. Durations are whole seconds, rounded up.

// ZoneInfo is an element of the reply to GET /sliding_ratelimit/zones.
type ZoneInfo struct {
	Name      string            `json:"name"`
	Algorithm string            `json:"algorithm"`
	Key       string            `json:"key"`
	Rates     []Rate            `json:"rates"`
	Plans     map[string][]Rate `json:"plans,omitempty"` // an unlimited plan has no rates
	RateFrom  string            `json:"rate_from,omitempty"`
	Timezone  string            `json:"timezone,omitempty"`
	Mode      string            `json:"mode"`
	Store     string            `json:"store"`
	StoreUp   bool              `json:"store_up"`

	// Decided counts this node's requests, across reloads. Refused includes the refusals that were only
	// observed.
	Decided int64 `json:"decided"`
	Refused int64 `json:"refused"`

	// MissingKeys counts the requests that lacked the key, skipped ones too.
	MissingKeys int64 `json:"missing_keys"`

	// Keys and Bytes are of this node's memory, not of a shared store.
	Keys  int64 `json:"keys"`
	Bytes int64 `json:"bytes"`
}

// Rate is a limit and its window.
type Rate struct {
	Limit  int64  `json:"limit"`
	Window string `json:"window"`
}

// Identity is a key as it is shown, and as a Selector can name it.
type Identity struct {
	Key         string `json:"key"`
	Fingerprint string `json:"fingerprint"`
}

// TopKey is an element of the reply to GET .../top.
type TopKey struct {
	Identity
	Refusals    int64  `json:"refusals"`
	Window      string `json:"window"`
	LastRefused int64  `json:"last_refused"` // seconds ago
}

// HeavyKey is an element of the reply to GET .../top?by=usage. Its window is the one that it has used most.
type HeavyKey struct {
	Identity
	Used   int64  `json:"used"`
	Window string `json:"window"`
}

// Term is how long a ban or a grant still lasts, and the operator's reason.
type Term struct {
	EndsIn int64  `json:"ends_in"`
	Reason string `json:"reason"`
}

// Ban is an element of the reply to GET .../bans.
type Ban struct {
	Identity
	Term
	Automatic bool `json:"automatic"` // the zone's ban option began it
}

// Granted is what a grant gives.
type Granted struct {
	Term
	Rates     []string `json:"rates"`
	Unlimited bool     `json:"unlimited"`
}

// Grant is an element of the reply to GET .../grants.
type Grant struct {
	Identity
	Granted
}

// Progress is a line of a Progressive reply. Only the last has a List, which is incomplete if it has an Error.
type Progress[Item any] struct {
	Done    float64 `json:"done"` // from 0 to 1
	List    []Item  `json:"list,omitzero"`
	Omitted int     `json:"omitted,omitempty"`
	Error   string  `json:"error,omitempty"`
}

// Selector names a key in one of four ways. It is the body of unban and revoke.
type Selector struct {
	Key         Values `json:"key,omitempty"`
	IP          string `json:"ip,omitempty"`
	Fingerprint string `json:"fingerprint,omitempty"`

	// KeyBase64 is Key for values that are not UTF-8, which JSON cannot carry as text.
	KeyBase64 [][]byte `json:"key_base64,omitempty"`
}

// InspectRequest is the body of inspect and reset.
type InspectRequest struct {
	Selector
	Plan string `json:"plan,omitempty"`
}

// BanRequest is the body of ban.
type BanRequest struct {
	Selector
	For    string `json:"for"`
	Reason string `json:"reason,omitempty"`
}

// RangesRequest is the body of ban-ranges and unban-ranges.
type RangesRequest struct {
	Ranges []string `json:"ranges"`
	For    string   `json:"for,omitempty"`
	Reason string   `json:"reason,omitempty"`
}

// GrantRequest is the body of grant.
type GrantRequest struct {
	BanRequest
	Rates     []string `json:"rates,omitempty"`
	Unlimited bool     `json:"unlimited,omitempty"`
}

// Values has a value for each of a key's placeholders.
type Values []string

// UnmarshalJSON reads a list, or a lone string.
func (v *Values) UnmarshalJSON(data []byte) error {
	var one string
	if json.Unmarshal(data, (*[]string)(v)) == nil {
		return nil
	}
	if json.Unmarshal(data, &one) != nil {
		return errors.New("key must be a string or a list of strings")
	}
	*v = Values{one}
	return nil
}

// Usage is the reply to inspect.
type Usage struct {
	Zone string `json:"zone"`
	Identity
	Plan      string        `json:"plan,omitempty"` // empty for the zone's own rates
	Unlimited bool          `json:"unlimited,omitempty"`
	Windows   []WindowUsage `json:"windows"`
	Banned    bool          `json:"banned"`
	BanEndsIn int64         `json:"ban_ends_in,omitempty"`

	// BannedRange is a range that an operator has banned, and that holds the key's address.
	BannedRange string `json:"banned_range,omitempty"`

	OperatorBan *Term    `json:"operator_ban,omitempty"`
	Grant       *Granted `json:"grant,omitempty"`

	// RateFrom is the zone's, if it has one. The key's requests may then bring other rates.
	RateFrom string `json:"rate_from,omitempty"`
}

// WindowUsage is a key's usage of one window, or of its slots if that is concurrent.
// Limit, Remaining and Reset are absent for a window that comes only from rate_from or from an earlier
// grant.
type WindowUsage struct {
	Limit     *int64 `json:"limit,omitempty"`
	Window    string `json:"window"`
	Used      int64  `json:"used"`
	Remaining *int64 `json:"remaining,omitempty"`
	Reset     *int64 `json:"reset,omitempty"`
}

// Change is what the replies to all changes have.
type Change struct {
	Zone string `json:"zone"`
	Identity

	// Shared is false for a zone in memory, where other nodes know nothing of the change.
	Shared bool `json:"shared"`

	// Observing zones refuse nobody.
	Observing bool `json:"observing,omitempty"`

	// Unsaved is why a restart would undo the change.
	Unsaved string `json:"unsaved,omitempty"`
}

// ResetResult is the reply to reset.
type ResetResult struct {
	Change
	Reset    bool `json:"reset"`               // always true
	WasEmpty bool `json:"was_empty,omitempty"` // the key had no usage and no ban
}

// BanResult is the reply to ban and ban-ranges.
type BanResult struct {
	Change
	Term
}

// UnbanResult is the reply to unban and unban-ranges.
type UnbanResult struct {
	Change
	Lifted bool `json:"lifted"` // false if there was no ban

	// RefusedFor is how many seconds the key's usage still refuses it. BannedRange is a wider range that
	// is still banned.
	RefusedFor  int64  `json:"refused_for,omitempty"`
	BannedRange string `json:"banned_range,omitempty"`
}

// GrantResult is the reply to grant.
type GrantResult struct {
	Change
	Granted
}

// RevokeResult is the reply to revoke.
type RevokeResult struct {
	Change
	Revoked bool `json:"revoked"` // false if the key had no grant
}
