package accesslog

import (
	"errors"
	"fmt"
	"strings"
	"testing"
)

func TestNginxLinesNeedNotBeValidJSON(t *testing.T) {
	for value, want := range map[string]string{
		`"a\x22b\xC3\xA9"`:       `a\x22b\xC3\xA9`,
		"\"a\tb\x01\"":           "a\tb\x01",
		"\"\xff\xc3\"":           "\xff\xc3",
		`"\q \u12 \u00e9 \" \\"`: `\q \u12 é " \`,
		`"\\x \x"`:               `\x \x`,
		`"000 \x"`:               `000 \x`,
		`000`:                    `000`,
		`10.0.0.1`:               `10.0.0.1`,
		`NaN`:                    `NaN`,
		`true,"status":009`:      ``,
	} {
		e, err := newParser(testOptions).parse([]byte(`{"msec":1772366400.5,"remote_addr":"192.0.2.1","tenant":` + value + `}`))
		if err != nil || e.Fields[0] != want {
			t.Errorf("%q gave %q, %v; want %q", value, e.Fields, err, want)
		}
	}
}

func TestOtherFlawsAreNotRepaired(t *testing.T) {
	for _, value := range []string{``, `-`, `word`, `"a"b"`, `"a\"`, `1,`, `1}{"a":1`, strings.Repeat("[", 20_000) + strings.Repeat("]", 20_000)} {
		line := `{"msec":1772366400.5,"remote_addr":"192.0.2.1","tenant":` + value + `}`
		if _, err := newParser(testOptions).parse([]byte(line)); !errors.Is(err, errBrokenJSON) {
			t.Errorf("%.20q gave %v, want %v", value, err, errBrokenJSON)
		}
	}
}

func TestTheFirstOfDuplicateMembersCountsExceptAmongHeaders(t *testing.T) {
	e, err := newParser(testOptions).parse([]byte(`{"ts":1772366400,"logger":"http.log.access","tenant":"a","tenant":"b",` +
		`"request":{"uri":"/a","uri":"/b","headers":{"User-Agent":[ "a", "b" ],"User-Agent":["c"]},"headers":{"User-Agent":["d"]}},` +
		`"request":{"host":"second.example"}}`))
	if got, want := fmt.Sprintf("%q %q %q %q", e.Host, e.URI, e.Headers, e.Fields), `"" "/a" [["a" "b" "c"]] ["a"]`; err != nil || got != want {
		t.Errorf("got %s, %v; want %s", got, err, want)
	}
}
