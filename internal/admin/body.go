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

// withKey gives handle the request's body and the key in it, and serves its reply. The errors
// quote nothing from the body, since Caddy logs them and the key may be a secret.
func withKey[Body body, Reply any](handle func(*zone.Zone, key.Key, Body) (Reply, error)) zoneHandler {
	return func(w http.ResponseWriter, r *http.Request, z *zone.Zone) error {
		var b Body
		if err := readJSON(w, r, maxBody, &b, keyForms+b.others()); err != nil {
			return err
		}
		k, err := keyIn(b, z.Key)
		if err != nil {
			return failf(http.StatusBadRequest, "%w", err)
		}
		reply, err := handle(z, k, b)
		if err != nil {
			return err
		}
		return writeJSON(w, reply)
	}
}

func readJSON[Body any](w http.ResponseWriter, r *http.Request, most int64, into *Body, form string) error {
	text, err := io.ReadAll(http.MaxBytesReader(w, r.Body, most))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return failf(http.StatusRequestEntityTooLarge, "the body is over %d bytes", most)
	}
	if err != nil || !json.Valid(text) || caddy.StrictUnmarshalJSON(text, into) != nil {
		return failf(http.StatusBadRequest, "the body must be JSON: %s", form)
	}
	return nil
}

func keyIn(b body, template *key.Template) (key.Key, error) {
	s := b.selector()
	if s.Key == nil {
		for _, value := range s.KeyBase64 {
			s.Key = append(s.Key, string(value))
		}
		s.KeyBase64 = nil
	}
	switch {
	case s.KeyBase64 != nil:
		return key.Key{}, errors.New(`give "key" or "key_base64", and not both`)
	case len(s.Key) > 0 && !slices.Contains(s.Key, "") && s.IP+s.Fingerprint == "":
		return template.FromValues(s.Key)
	case s.IP != "" && s.Key == nil && s.Fingerprint == "":
		return template.FromAddress(s.IP)
	case s.Fingerprint != "" && s.Key == nil && s.IP == "":
		return key.FromFingerprint(s.Fingerprint)
	}
	return key.Key{}, errors.New("give exactly one of " + keyForms + b.others())
}
