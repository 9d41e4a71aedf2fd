package override

import (
	"errors"
	"strings"
	"testing"
)

func TestAFileWithATermThatHasNoEndIsRefused(t *testing.T) {
	for _, edit := range [][]string{
		{"1744938000000", "null"}, {`"ends":1744941600000,`, ""}, {`"ban"`, `"x"`, `"grant"`, `"y"`},
	} {
		text := strings.NewReplacer(edit...).Replace(pinnedPage)
		if err := New(func() int64 { return epoch }).Load(sectionOf(text)); !errors.Is(err, errDamaged) {
			t.Errorf("got %v for %s", err, text)
		}
	}
}
