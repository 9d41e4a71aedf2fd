package admin

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/zone"
)

// maxBody has room for a key from a request header of 100 KB.
const maxBody = 256 << 10

const keyForms = `{"key": "value"} (or a list of values), {"ip": "address"} or {"fingerprint": "digits"}`

// body is a request's JSON.
type body interface {
	selector() Selector

	// others describes the fields beside the key.
	others() string
}

func (s Selector) selector() Selector { return s }
func (Selector) others() string       { return "" }

func (InspectRequest) others() string { return `, and optionally "plan"` }
func (BanRequest) others() string     { return `, with "for": "24h", and optionally "reason"` }

func (GrantRequest) others() string {
	return `, with "rates": ["5000/1m"] or "unlimited": true, "for": "48h", and optionally "reason"`
}

// read returns the request's body and the key in it. Its errors quote nothing from
// there, since Caddy logs them and the key may be a secret.
func read[Body body](z *zone.Zone, r *http.Request) (b Body, k key.Key, err error) {
	text, err := io.ReadAll(r.Body)
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return b, k, failf(http.StatusRequestEntityTooLarge, "the body is over %d bytes", maxBody)
	}
	if err != nil || !json.Valid(text) || caddy.StrictUnmarshalJSON(text, &b) != nil {
		return b, k, failf(http.StatusBadRequest, "the body must be JSON: %s%s", keyForms, b.others())
	}

	s := b.selector()
	if s.Key == nil {
		for _, value := range s.KeyBase64 {
			s.Key = append(s.Key, string(value))
		}
		s.KeyBase64 = nil
	}
	switch {
	case s.KeyBase64 != nil:
		err = errors.New(`give "key" or "key_base64", and not both`)
	case len(s.Key) > 0 && !slices.Contains(s.Key, "") && s.IP+s.Fingerprint == "":
		k, err = z.Key.FromValues(s.Key)
	case s.IP != "" && s.Key == nil && s.Fingerprint == "":
		k, err = z.Key.FromAddress(s.IP)
	case s.Fingerprint != "" && s.Key == nil && s.IP == "":
		k, err = key.FromFingerprint(s.Fingerprint)
	default:
		err = errors.New("give exactly one of " + keyForms + b.others())
	}
	if err != nil {
		return b, k, failf(http.StatusBadRequest, "%w", err)
	}
	return b, k, nil
}
