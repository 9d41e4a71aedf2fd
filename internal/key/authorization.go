package key

import (
	"encoding/base64"
	"strings"
)

// registeredSchemes are those of IANA's authentication schemes that have more than one capital, or none.
var registeredSchemes = []string{"DPoP", "GNAP", "HOBA", "OAuth", "PrivateToken", "SCRAM-SHA-1", "SCRAM-SHA-256", "vapid"}

const basicPrefix = "Basic "

// normalAuthorization gives one spelling to the credentials that backends take for the
// same. Stored digests are of its results, so they are a stored format.
func normalAuthorization(value string) string {
	value = trim(value)
	end := strings.IndexAny(value, " \t")
	if end < 0 {
		return value // a bare token
	}
	scheme, credentials := normalScheme(value[:end]), trim(value[end:])
	switch {
	case scheme == "Basic":
		return basicPrefix + base64.StdEncoding.EncodeToString(decodeBasic(credentials))
	case scheme == value[:end] && credentials == value[end+1:] && value[end] == ' ':
		return value
	}
	return scheme + " " + credentials
}

func normalScheme(scheme string) string {
	if scheme == "Bearer" {
		return scheme
	}
	for _, registered := range registeredSchemes {
		if strings.EqualFold(scheme, registered) {
			return registered
		}
	}
	return strings.ToUpper(scheme[:1]) + strings.ToLower(scheme[1:])
}

// decodeBasic is as lax as Node's decoder, which takes either alphabet, skips other characters and stops at the padding.
func decodeBasic(credentials string) []byte {
	credentials, _, _ = strings.Cut(strings.TrimLeft(credentials, "="), "=")
	decoded, _ := base64.RawStdEncoding.DecodeString(strings.Map(func(r rune) rune {
		switch {
		case r == '-':
			return '+'
		case r == '_':
			return '/'
		case r == '+' || r == '/' || '0' <= r && r <= '9' || 'A' <= r && r <= 'Z' || 'a' <= r && r <= 'z':
			return r
		}
		return -1
	}, credentials))
	return decoded
}

// withoutPassword returns Basic credentials as their user alone, and reports whether that is what the value is.
func withoutPassword(value string) (shown string, isBasic bool) {
	credentials, isBasic := strings.CutPrefix(value, basicPrefix)
	if !isBasic {
		return value, false
	}
	user, _, _ := strings.Cut(string(decodeBasic(credentials)), ":")
	return basicPrefix + user, true
}
