package setting

import (
	"crypto/sha256"
	"fmt"
	"os"
	"regexp"
	"strings"

	"github.com/caddyserver/caddy/v2"
)

var hostPlaceholder = regexp.MustCompile(`\{(env|file)\.[^{}]+\}`)

// DependsOnHost reports whether text holds {env.*} or {file.*}.
func DependsOnHost(text string) bool { return hostPlaceholder.MatchString(text) }

// OnAnyHost puts a letter in the place of {env.*} and {file.*}, so that the rest of
// text can be checked where their values are unknown.
func OnAnyHost(text string) string { return hostPlaceholder.ReplaceAllString(text, "x") }

// Host expands placeholders and reads files, where Caddy runs.
type Host struct {
	Checker
	read []byte
}

// Digest covers a config and all that the host has handed out for it, so a rotated
// password or certificate changes it.
func (h *Host) Digest(config string) [sha256.Size]byte {
	return sha256.Sum256(append(h.read, config...))
}

// Expand fills in {env.*} and {file.*}. It leaves all other braces alone, since a
// password may hold them.
func (h *Host) Expand(option, text string) string {
	text = hostPlaceholder.ReplaceAllStringFunc(text, func(placeholder string) string {
		value, _ := caddy.NewReplacer().GetString(placeholder[1 : len(placeholder)-1])
		fromFile := strings.HasPrefix(placeholder, "{file.")
		if fromFile {
			value = strings.TrimSpace(strings.TrimPrefix(value, "\ufeff")) // editors add these
		}
		// A login from {env.*} may be empty, so that one config can serve hosts with and without a login.
		if value == "" && (!isLogin(option) || fromFile) {
			h.Failf(option, "%s expands to nothing; set it where Caddy runs", placeholder)
		}
		return value
	})
	h.read = fmt.Appendf(h.read, "%q", text)
	return text
}

func isLogin(option string) bool {
	return strings.HasSuffix(option, "password") || strings.HasSuffix(option, "username")
}

// File returns the content of a file, whose name may hold placeholders.
func (h *Host) File(option, name string) []byte {
	data, err := os.ReadFile(h.Expand(option, name))
	h.Check(option, err)
	h.read = append(h.read, data...)
	return data
}

// urlParts finds a URL's scheme, and a harmless host, port and path at its end.
var urlParts = regexp.MustCompile(`(?s)^(\w+://)?(?:([^=]*@)?((?:[\w./{}-]*|\[[\w:]+\])(?::\d{1,5})?(?:/\d*)?)|.*)$`)

// WithoutSecrets keeps of a URL, however malformed, only what cannot be a password.
func WithoutSecrets(url string) string {
	parts := urlParts.FindStringSubmatch(url)
	switch scheme, login, host := parts[1], parts[2], parts[3]; {
	case scheme+host == url:
		return url
	case login != "":
		return scheme + "***@" + host
	default:
		return scheme + "***"
	}
}
