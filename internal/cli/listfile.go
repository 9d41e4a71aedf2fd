package cli

import (
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/override"
)

const largestList = 16 << 20

// readList returns the addresses and ranges in a file, or in stdin for "-". One bad line fails it all.
func readList(name string, stdin io.Reader) (ranges []string, err error) {
	from := stdin
	if name != "-" {
		file, err := os.Open(name)
		if err != nil {
			return nil, err
		}
		defer func() { _ = file.Close() }()
		from = file
	}
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(from, unicode.BOMOverride(transform.Nop)), largestList+1))
	switch {
	case err != nil:
		return nil, err
	case len(text) > largestList:
		return nil, fmt.Errorf("%s is over %d MiB", name, largestList>>20)
	}

	listed := map[string]bool{}
	for i, line := range strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n", ";", "#").Replace(string(text)), "\n") {
		line, _, _ = strings.Cut(line, "#")
		if line = strings.TrimSpace(line); line == "" || listed[line] {
			continue
		}
		if _, err := key.ParseBannable(line); err != nil {
			return nil, fmt.Errorf("%s, line %d: %w; nothing was changed", name, i+1, err)
		}
		if ranges, listed[line] = append(ranges, line), true; len(ranges) > override.Max {
			return nil, fmt.Errorf("%s has over %d ranges, which is the most that a zone can ban; nothing was changed", name, override.Max)
		}
	}
	if ranges == nil {
		return nil, fmt.Errorf("%s has no address or range", name)
	}
	return ranges, nil
}
