// Package key finds who or what a request counts against.
package key

import (
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Default is the template of a zone that names none.
const Default = "{" + string(ClientIP) + "}"

// The prefix lengths by which addresses are grouped, unless configured.
const (
	DefaultIPv4Prefix = 32
	DefaultIPv6Prefix = 64
)

// Missing is what to do with a request that lacks a value of its key.
type Missing string

// The choices of on_missing_key.
const (
	MissingIP     Missing = "ip"
	MissingSkip   Missing = "skip"
	MissingReject Missing = "reject"
	MissingShared Missing = "shared"
)

// ParseMissing reads a choice of on_missing_key.
func ParseMissing(text string) (Missing, error) {
	switch choice := Missing(strings.ToLower(text)); choice {
	case MissingIP, MissingSkip, MissingReject, MissingShared:
		return choice, nil
	}
	return "", fmt.Errorf("%q is unknown; use ip, skip, reject or shared", text)
}

// Options shape a template's keys.
type Options struct {
	IPv4Prefix, IPv6Prefix int
	OnMissing              Missing

	// IgnoreCase makes one key of values that differ only in case, Unicode form or the space around them.
	// IgnoreAccents does that too, and also drops combining marks and invisible characters.
	IgnoreCase, IgnoreAccents bool

	// Show makes keys print their values instead of their fingerprint.
	Show bool

	// Warn, if set, hears once of each kind of trouble that only requests reveal.
	Warn func(message string)
}

// Template makes keys. It is safe for concurrent use.
type Template struct {
	Options
	text  string
	parts []part // none in a global zone

	warnedUnknown, warnedNoAddress sync.Once
}

// Request is what a template reads.
type Request struct {
	HTTP *http.Request

	// ClientIP is from ParseAddress. If it is the zero Addr, it is read from HTTP when needed.
	ClientIP netip.Addr

	// Values gives the placeholders that are not addresses, headers, query
	// parameters or cookies.
	Values Values
}

func (r *Request) clientIP() netip.Addr {
	if !r.ClientIP.IsValid() && r.HTTP != nil {
		r.ClientIP = ClientAddress(r.HTTP)
	}
	return r.ClientIP
}

// Values gives a request's placeholders. A caddy.Replacer does, for all but the fields of its body.
type Values interface {
	GetString(placeholder string) (value string, known bool)
}

// Outcome says whether a request has a key.
type Outcome uint8

// A request is counted under its key or under one that stands in for it, passed uncounted, or
// answered with 400: for a key that is missing, or for one that could be read in two ways.
const (
	Counted Outcome = iota
	StoodIn
	Skipped
	Rejected
	Ambiguous
)

// Parse splits a template, or reads the word global. The text between
// placeholders is the same for every request, so it is no part of a key.
func Parse(text string, options Options) (*Template, error) {
	t := &Template{Options: options, text: globalKey.label}
	if strings.EqualFold(text, "global") {
		return t, nil
	}
	text = expand(text)
	t.text = text
	if strings.ContainsAny(placeholderPattern.ReplaceAllString(text, ""), "{}") {
		return nil, fmt.Errorf("%q has a stray brace; write placeholders as in {header.X-Api-Key}", text)
	}
	for _, match := range placeholderPattern.FindAllString(text, -1) {
		p, err := ParsePlaceholder(match)
		if err != nil {
			return nil, err
		}
		if p == "http.request.remote" {
			return nil, errors.New("{remote} includes the port, so each connection would get its own quota; write {client_ip}")
		}
		t.parts = append(t.parts, newPart(p))
	}
	if len(t.parts) == 0 {
		return nil, fmt.Errorf("%q has no placeholder, so all clients would share it; write global for that, or a placeholder such as {client_ip}", text)
	}
	return t, nil
}

// String returns the template with its shorthands written out.
func (t *Template) String() string { return t.text }

// Placeholders returns what the template reads, in order. A nil Template reads nothing.
func (t *Template) Placeholders() []Placeholder {
	if t == nil {
		return nil
	}
	placeholders := make([]Placeholder, len(t.parts))
	for i, p := range t.parts {
		placeholders[i] = p.placeholder
	}
	return placeholders
}

// ReadsClientIP reports whether {client_ip} is any part of the key.
func (t *Template) ReadsClientIP() bool {
	return slices.ContainsFunc(t.parts, func(p part) bool { return p.source == fromClientIP })
}

// Warnings returns what is legal in the template but probably not meant.
func (t *Template) Warnings() (warnings []string) {
	for _, p := range t.parts {
		switch {
		case p.placeholder == "remote_ip":
			warnings = append(warnings, "Caddy has a matcher remote_ip but no such placeholder; use {client_ip}")
		case p.placeholder.Misspelling() != "":
			warnings = append(warnings, "key reads "+p.placeholder.String()+", "+p.placeholder.Misspelling())
		case p.source != fromHeader:
		case slices.Contains([]string{"X-Forwarded-For", "X-Real-Ip", "Forwarded", "Cf-Connecting-Ip", "True-Client-Ip"}, p.name):
			warnings = append(warnings, "clients can forge "+p.name+" to get fresh keys; set trusted_proxies and use {client_ip}")
		case p.name == "Host":
			warnings = append(warnings, "Host is not among the request's headers, so the key is always missing; use {host}")
		case strings.ContainsAny(p.name, "_."):
			warnings = append(warnings, "Caddy drops the request header "+p.name+" unless the server allows it, because of its _ or .")
		}
	}
	return warnings
}

// Of returns the request's key.
func (t *Template) Of(r *Request) (Key, Outcome) {
	if len(t.parts) == 0 {
		return globalKey, Counted
	}
	if len(t.parts) == 1 && t.parts[0].isAddress() {
		if address := t.parts[0].address(r); address.IsValid() {
			return addressKey(t.mask(address)), Counted
		}
		return t.fallBack(r, missing)
	}

	values := make([]string, 0, 4)
	worst := found
	for i := range t.parts {
		value, finding := t.valueOf(&t.parts[i], r)
		values, worst = append(values, value), max(worst, finding)
	}
	if worst != found {
		return t.fallBack(r, worst)
	}
	return t.valuesKey(values), Counted
}

func (t *Template) valueOf(p *part, r *Request) (string, finding) {
	if p.isAddress() {
		if address := p.address(r); address.IsValid() {
			return formatAddress(t.mask(address)), found
		}
		return "", missing
	}
	if p.source == fromHeader || p.source == fromQuery || p.source == fromCookie {
		return t.oneValueOf(p, r)
	}
	value, finding := p.value(r)
	if finding == unknown {
		t.warn(&t.warnedUnknown, "the key's placeholder "+p.placeholder.String()+" is unknown when the limiter runs, so the key is missing; "+
			"if authentication sets it, put that and then sliding_ratelimit inside route { }")
	}
	if value = p.normal(value); t.Fold(value) == "" {
		finding = max(finding, missing)
	}
	return value, finding
}

// oneValueOf reads a part that a request may repeat.
func (t *Template) oneValueOf(p *part, r *Request) (string, finding) {
	values, ifNone := p.values(r)
	if len(values) == 0 {
		return "", ifNone
	}
	value := t.normal(p, values[0])
	folded := t.Fold(value)
	for _, other := range values[1:] {
		if t.Fold(t.normal(p, other)) == folded {
			continue
		}
		if p.source == fromCookie {
			return "", doubtful
		}
		return "", repeated
	}
	if folded == "" {
		return "", missing
	}
	return value, found
}

func (t *Template) normal(p *part, value string) string {
	// CloudFront adds the port, with no brackets around an IPv6 address.
	if port := strings.LastIndexByte(value, ':'); p.isHeader(viewerAddress) && port > 0 {
		if address := ParseAddress(strings.Trim(value[:port], "[]")); address.IsValid() {
			return formatAddress(t.mask(address))
		}
	}
	return p.normal(value)
}

// Fold returns a value as ignore_case or ignore_accents spells it.
func (t *Template) Fold(value string) string {
	switch {
	case t.IgnoreAccents:
		return foldAccents(value)
	case t.IgnoreCase:
		return fold(value)
	}
	return value
}

// HasText reports whether the template reads anything but addresses.
func (t *Template) HasText() bool {
	return slices.ContainsFunc(t.parts, func(p part) bool { return !p.isAddress() })
}

// valuesKey takes a value for each part, and may overwrite them.
func (t *Template) valuesKey(values []string) Key {
	k, hasPassword := Key{Digest: t.digestOf(values)}, false
	for i := range values {
		if t.parts[i].isHeader(authorization) {
			values[i], hasPassword = withoutPassword(values[i])
		}
	}
	switch {
	case t.Show:
		for i := range values {
			values[i] = t.Fold(values[i])
		}
		k.label = labelOf(strings.Join(values, " "))
	case hasPassword:
		// Whoever reads a log could test guesses against the key's own fingerprint.
		k.label = basicPrefix + t.digestOf(values).String()[:8]
	}
	return k
}

func (t *Template) digestOf(values []string) store.Key {
	data := append(make([]byte, 0, 128), kindValues)
	for _, value := range values {
		data = appendValue(data, t.Fold(value))
	}
	return digest(data)
}

// ForLog returns a key that is known only by its fingerprint as a log may show it.
// The fingerprint is hidden if it may be the hash of a password.
func (t *Template) ForLog(k Key) Key {
	if k.isStored && !k.address.IsValid() && slices.ContainsFunc(t.parts, func(p part) bool { return p.isHeader(authorization) }) {
		k.label = "(credentials)"
	}
	return k
}

// fallBack never lets a doubtful key skip the limit, since the backend may
// well honour one of its values.
func (t *Template) fallBack(r *Request, why finding) (Key, Outcome) {
	switch {
	case why == repeated || why == doubtful && t.OnMissing == MissingReject:
		return Key{}, Ambiguous
	case t.OnMissing == MissingReject:
		return Key{}, Rejected
	case t.OnMissing == MissingSkip && why != doubtful:
		return Key{}, Skipped
	case t.OnMissing == MissingShared && why != doubtful:
		return sharedKey, StoodIn
	case !r.clientIP().IsValid():
		t.warn(&t.warnedNoAddress, "requests have no client address, as on a unix socket, so they share one count; set trusted_proxies_unix or another key")
		return sharedKey, StoodIn
	}
	return addressKey(t.mask(r.clientIP())), StoodIn
}

func (t *Template) warn(once *sync.Once, message string) {
	if t.Warn != nil {
		once.Do(func() { t.Warn(message) })
	}
}

func (t *Template) mask(address netip.Addr) netip.Prefix {
	address, bits := behindNAT64(address), t.IPv6Prefix
	switch {
	case address.Is4():
		bits = t.IPv4Prefix
	case localNAT64.Contains(address):
		bits = address.BitLen()
	}
	return netip.PrefixFrom(address, bits).Masked()
}
