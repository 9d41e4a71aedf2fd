package cli

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/live"
)

func TestALiveSampleFitsTheScreen(t *testing.T) {
	sample := new(live.Sample)
	for _, list := range sample.Lists() {
		*list = slices.Repeat([]live.Rate{{Name: strings.Repeat("x", 200), Requests: 123456}}, 50)
	}
	for _, screen := range [][2]int{{40, 14}, {40, 16}, {80, 24}, {200, 60}} {
		text := drawLive(sample, 1, []error{errors.New("a node is down")}, screen[0], screen[1])
		lines := strings.Split(text, "\n")
		if len(lines) > screen[1] || slices.ContainsFunc(lines, func(line string) bool { return utf8.RuneCountInString(line) > screen[0] }) || !strings.Contains(text, "USER AGENT") {
			t.Errorf("on %v:\n%s", screen, text)
		}
	}
}
