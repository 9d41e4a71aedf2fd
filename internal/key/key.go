package key

import (
	"crypto/sha256"
	"encoding/binary"
	"net/netip"
	"strconv"
	"unicode/utf8"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/printable"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Key is who or what a request counts against.
type Key struct {
	Digest store.Key

	address netip.Prefix // if the key is an address
	label   string       // if the key may be shown as text

	isStored bool // so its values are unknown
}

// Stores hold digests, so what goes into one is a stored format: the first 16
// bytes of the SHA-256 of a kind, followed by
//
//	'a'  the masked address as 16 bytes, and its prefix length as 1
//	'r'  the same for a range that is banned, whatever its clients' keys
//	'v'  for each value, its length as a varint and its bytes
//	'g'  nothing: the key of a global zone
//	'm'  nothing: the key that requests with a missing key share
const (
	kindAddress = 'a'
	kindRange   = 'r'
	kindValues  = 'v'
)

var (
	globalKey = Key{Digest: digest([]byte{'g'}), label: "global"}
	sharedKey = Key{Digest: digest([]byte{'m'}), label: "(missing)"}
)

// maxLabel bounds what a client can make a log line or a table hold.
const maxLabel = 128

func digest(data []byte) store.Key {
	sum := sha256.Sum256(data)
	return store.Key(sum[:len(store.Key{})])
}

func addressKey(address netip.Prefix) Key { return prefixKey(kindAddress, address) }

// OfRange returns the key under which a range is banned.
func OfRange(clients netip.Prefix) Key { return prefixKey(kindRange, clients) }

// OfRanges returns the key by which one or more ranges are shown.
func OfRanges(ranges []netip.Prefix) Key {
	if len(ranges) == 1 {
		return OfRange(ranges[0])
	}
	return Key{label: strconv.Itoa(len(ranges)) + " ranges"}
}

func prefixKey(kind byte, address netip.Prefix) Key {
	var data [18]byte
	bytes := address.Addr().As16()
	data[0], data[17] = kind, byte(address.Bits())
	copy(data[1:], bytes[:])
	return Key{Digest: digest(data[:]), address: address}
}

func appendValue(data []byte, value string) []byte {
	return append(binary.AppendUvarint(data, uint64(len(value))), value...)
}

// labelOf returns a bounded and escaped copy of text.
func labelOf(text string) string {
	suffix := ""
	if len(text) > maxLabel {
		end := maxLabel
		for end > maxLabel-utf8.UTFMax && !utf8.RuneStart(text[end]) {
			end--
		}
		text, suffix = text[:end], "…"
	}
	return printable.Escape(text) + suffix
}

// String returns the key as logs and the admin API show it: an address as it
// is, and anything else as its fingerprint unless the template shows keys. Of Basic
// credentials only the user goes into it. It holds no control characters.
func (k Key) String() string {
	switch {
	case k.address.IsValid():
		return formatAddress(k.address)
	case k.label != "":
		return k.label
	}
	return k.Digest.String()
}

func formatAddress(address netip.Prefix) string {
	if address.IsSingleIP() {
		return address.Addr().String()
	}
	return address.String()
}

// Address returns the address that the key stands for, or the zero Prefix.
func (k Key) Address() netip.Prefix { return k.address }

// Stored returns a key as a store knows it. The address may be the zero Prefix.
func Stored(digest store.Key, address netip.Prefix) Key {
	for _, named := range []Key{globalKey, sharedKey} {
		if digest == named.Digest {
			return named
		}
	}
	return Key{Digest: digest, address: address, isStored: true}
}

// FromFingerprint returns the key that has the given fingerprint.
func FromFingerprint(fingerprint string) (k Key, err error) {
	k.isStored, err = true, k.Digest.UnmarshalText([]byte(fingerprint))
	return k, err
}
