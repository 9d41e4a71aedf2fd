package replay

import (
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
)

// redactedValue is what Caddy logs in the place of credentials.
const redactedValue = "REDACTED"

// keyer finds the keys of logged requests, and knows why when it finds none.
type keyer struct {
	template *key.Template
	parts    []keyPart

	// For a client that is logged as a host name: the template with the name in the
	// place of each address, and the name alone.
	byName, name *key.Template

	headers, fields []string // what the log must be read for

	found, missing, redacted int64
	named                    int64 // requests whose client is a host name
}

// keyPart is one placeholder of the template.
type keyPart struct {
	placeholder key.Placeholder
	header      string        // that holds the value, if one does
	alone       *key.Template // of this placeholder only
	seen        bool
	wasRedacted bool
}

func newKeyer(text string, options key.Options) (*keyer, error) {
	template, err := key.Parse(text, options)
	if err != nil {
		return nil, err
	}
	k := &keyer{template: template, name: derivedTemplate(namePlaceholder.String(), key.Options{Show: true}), byName: withNames(template)}
	for _, p := range template.Placeholders() {
		part := keyPart{placeholder: p, header: headerOf(p), alone: derivedTemplate(p.String(), options)}
		switch field, isVar := strings.CutPrefix(string(p), varsPrefix); {
		case part.header != "":
			k.headers = append(k.headers, part.header)
		case isVar && p != key.ClientIP:
			k.fields = append(k.fields, field)
		case key.BodyFields(p) != nil:
			return nil, fmt.Errorf("access logs do not record bodies, so %s cannot be replayed; try the zone with mode observe instead", p)
		case !isLogged(p):
			return nil, fmt.Errorf("access logs do not record %s; have Caddy add it with \"log_append name %[1]s\", then replay with {vars.name}", p)
		}
		k.parts = append(k.parts, part)
	}
	return k, nil
}

func derivedTemplate(text string, options key.Options) *key.Template {
	template, _ := key.Parse(text, options) // its placeholders are known to be good
	return template
}

// withNames reads a host name in the place of each address, and shows it wherever an address would be shown.
func withNames(template *key.Template) *key.Template {
	name, options := namePlaceholder.String(), template.Options
	text := strings.NewReplacer(key.ClientIP.String(), name, key.RemoteHost.String(), name).Replace(template.String())
	options.Show = options.Show || !template.HasText()
	return derivedTemplate(text, options)
}

func headerOf(p key.Placeholder) string {
	if name, ok := strings.CutPrefix(string(p), key.HeaderPrefix); ok {
		return http.CanonicalHeaderKey(name)
	}
	if strings.HasPrefix(string(p), key.CookiePrefix) {
		return "Cookie"
	}
	return ""
}

func isLogged(p key.Placeholder) bool {
	if p == key.ClientIP || p == userPlaceholder || p == "http.request.proto" {
		return true
	}
	return slices.ContainsFunc([]string{"uri", "host", "port", "method", "remote.host"}, func(name string) bool {
		return strings.HasPrefix(unrewritten(string(p)), "http.request."+name)
	})
}

// keyOf reports false for a request that is counted under no key.
func (k *keyer) keyOf(r *request) (key.Key, bool) {
	for i := range k.parts {
		if part := &k.parts[i]; part.isRedacted(r) {
			part.wasRedacted = true
			k.redacted++
			return key.Key{}, false
		}
	}
	template, named := k.template, r.entry.ClientName != ""
	if named {
		template = k.byName
		k.named++
	}
	counted, outcome := template.Of(&r.Request)
	if outcome == key.Counted {
		k.found++
		return counted, true
	}

	k.missing++
	for i := range k.parts {
		if part := &k.parts[i]; k.found == 0 && !part.seen {
			_, alone := part.alone.Of(&r.Request)
			part.seen = alone == key.Counted || named && part.placeholder.IsAddress()
		}
	}
	if named && outcome == key.StoodIn && k.template.OnMissing != key.MissingShared {
		counted, _ = k.name.Of(&r.Request)
	}
	return counted, outcome == key.StoodIn
}

// usedClient reports whether the client's address went into any key.
func (k *keyer) usedClient() bool {
	return slices.Contains(k.template.Placeholders(), key.ClientIP) || k.missing > 0 && k.template.OnMissing == key.MissingIP
}

// isRedacted reports whether the part's value is REDACTED, whether Caddy or a log filter wrote that.
func (p *keyPart) isRedacted(r *request) bool {
	if !p.placeholder.FromClient() {
		return false
	}
	if values := r.HTTP.Header[p.header]; len(values) > 0 && (p.header != "Cookie" || values[0] == redactedValue) {
		return values[0] == redactedValue
	}
	value, _ := r.GetString(string(p.placeholder))
	return value == redactedValue
}

// whyNoKey returns an error if not one request had the key.
func (k *keyer) whyNoKey() error {
	if k.found > 0 {
		return nil
	}
	if i := slices.IndexFunc(k.parts, func(p keyPart) bool { return p.wasRedacted }); i >= 0 {
		return fmt.Errorf("the log redacts %s, so all its values look alike; Caddy hides Authorization and cookies unless the server option "+
			"log_credentials is set, and a log filter can hash a value rather than replace it", k.parts[i].placeholder)
	}
	if i := slices.IndexFunc(k.parts, func(p keyPart) bool { return !p.seen }); i >= 0 {
		return fmt.Errorf("no request in the log has %s; %s", k.parts[i].placeholder, k.parts[i].advice())
	}
	return fmt.Errorf("no request in the log has all of %v at once", k.template.Placeholders())
}

func (p *keyPart) advice() string {
	name, isVar := strings.CutPrefix(string(p.placeholder), varsPrefix)
	switch {
	case p.placeholder.IsAddress():
		return "a log filter may have hashed or deleted the addresses, or the clients came through a unix socket"
	case isVar:
		return fmt.Sprintf("have Caddy record it with \"log_append %s {vars.%[1]s}\"", name)
	case p.header != "":
		return "check its name, and that no log filter deletes it; Combined logs hold only Referer, User-Agent and X-Forwarded-For, and nginx JSON needs a field such as http_x_api_key"
	}
	return "check its name, and that the log's format records it"
}
