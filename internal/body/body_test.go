package body

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"
	"unicode/utf8"
)

const (
	asJSON      = "application/json"
	asForm      = "application/x-www-form-urlencoded"
	asMultipart = "multipart/form-data; boundary=B"
	unclear     = "(unclear)"
)

func parts(each ...string) (text string) {
	for _, part := range each {
		text += "--B\r\nContent-Disposition: form-data; " + part + "\r\n"
	}
	return text + "--B--\r\n"
}

const adaPart = "name=\"username\"\r\n\r\nada"

var cases = []struct{ field, contentType, query, body, want string }{
	{"", asJSON, "", `{"password": "x", "username": "ada"}`, "ada"},
	{"", asJSON + "; charset=UTF-8", "", "\ufeff\r\n" + `{"\u0075sername": "\u0061da"}` + "\r\n", "ada"},
	{"", "application/vnd.api+json", "", `{"Username": "ada", "uſername": "ada"}`, "ada"},
	{"", asForm, "", `{"username": "ada"}`, "ada"},
	{"", "", "", ` {"username": "ada"}`, "ada"},
	{"", asJSON, "", `{"username": 1.5e2}`, "150"},
	{"", asJSON, "", `{"username": 12345678901234567890123}`, "12345678901234567890123"},
	{"", asJSON, "", `{"username": true }`, "true"},
	{"user.name", asJSON, "", `{"name": "x", "user": {"id": [{"name": "y"}], "name": "ada"}}`, "ada"},
	{"", asForm, "", "password=a%26b&%75sername=%61da+l", "ada l"},
	{"", asForm, "username=ada", "username=ada&USERNAME=ada", "ada"},
	{"", "text/plain", "", "a=%&username=ada", "ada"},
	{"user.name", asForm, "", "user%5Bname%5D=ada&user%5Bid%5D=7", "ada"},
	{"user[name]", asJSON, "", `{"user": {"name": "ada"}}`, "ada"},
	{"", asMultipart, "", parts("name=\"file\"; filename*=utf-8''a\r\n\r\n\xff", adaPart), "ada"},
	{"", "multipart/form-data; boundary=WebKitFormBoundary1", "", strings.ReplaceAll(parts(adaPart), "--B", "--WebKitFormBoundary1"), "ada"},

	{"", asJSON, "", `{"username": "ada", "code": "x = f(&username[0], &username); y = 100%"}`, "ada"},

	{"", asForm, "username=&next=/50%off&username", "username=ada", "ada"},
	{"", asForm + "; charset=windows-1251", "", "username=%E0%E4%E0", "ада"},
	{"", asForm + "; charset=ISO-8859-15", "username=%A4", "username=%E2%82%AC", "€"},
	{"", asForm + "; charset=EUC-JP", "", "username=%A4%A2", "あ"},
	{"", asJSON + "; charset=latin1", "", "{\"username\": \"\xe1\"}", "á"},
	{"", asMultipart, "", parts("name=username\r\nContent-Type: text/plain; charset=koi8-r\r\n\r\n\xc1"), "а"},

	{"", asJSON, "username=ada", "", ""},
	{"", asJSON, "username=ada", `{"user": {"username": "x"}, "text": "\"username\": \"x\""}`, ""},
	{"", asJSON, "", `[{"user": {"username": "ada"}}, 1, []]`, ""},
	{"", asForm, "", `[a]=1`, ""},
	{"", asJSON, "", `{"username": null}`, ""},
	{"user.name", asJSON, "", `{"user": "ada"}`, ""},
	{"", asForm, "username=ada", "usernames=x&my_username=y", ""},
	{"", "application/octet-stream", "", "\x00\xff=%", ""},

	{"", asJSON, "", `{"username": "x2", "Username": "ada"}`, unclear},
	{"", asJSON, "", `{"username": null, "username": "ada"}`, unclear},
	{"user.name", asJSON, "", `{"user": {"name": "x"}, "USER": {"name": "ada"}}`, unclear},
	{"", asJSON, "username=ada", `{"username": "x"}`, unclear},
	{"", asJSON, "a=b;username=ada", `{"username": "x"}`, unclear},
	{"", asJSON, "", `{"username": "x", "pad": "&username=ada&"}`, unclear},
	{"", asForm, "", `{"username": "ada", "pad": "&username=x&"}`, unclear},
	{"", asForm, "", `{"username": "ada"}&username=x`, unclear},
	{"", asJSON, "", `{"username": ["ada"]}`, unclear},
	{"", asJSON, "", `[{"username": "ada"}]`, unclear},
	{"params.name", "text/plain", "", `[{"id": 1}, [{"params": {"name": "a"}}]]`, unclear},
	{"params.name", asJSON, "", `{"params": [{"name": "a"}]}`, unclear},
	{"", asJSON, "username=ada%", `{"username": "x"}`, unclear},
	{"", asForm + "; charset=utf-16", "", "username=ada", unclear},
	{"", asForm + "; charset=iso-2022-jp", "", "username=ada", unclear},
	{"", asForm + "; charset=EUC-JP", "", "username=%A4", unclear},
	{"", asJSON + "; charset=shift_jis", "", "{\"a\": \"\x83\\\"\", \"username\": \"x\"}", unclear},
	{"", asJSON, "", `{"username": {"$ne": ""}}`, unclear},
	{"", asJSON, "", `{"username": "x"} {"username": "ada"}`, unclear},
	{"", asJSON, "", `{"username": "x", /* */ "username": "ada"}`, unclear},
	{"", asJSON, "", `{"username": "ada"`, unclear},
	{"", asJSON, "", "{\x00\"\x00", unclear},
	{"", asJSON, "", " ", unclear},
	{"", asJSON, "", `{"username": "ada\u0000x"}`, unclear},
	{"", asJSON, "", `{"a":` + strings.Repeat("[", 20_000), unclear},
	{"", asJSON + "; charset=ibm037", "", `{"username": "x"}`, unclear},
	{"", asJSON + ", " + asForm, "", `{"username": "x"}`, unclear},
	{"", asForm, "", "username=ada&username=x1", unclear},
	{"", asForm, "", "username=x&+++username=ada", unclear},
	{"", asForm, "", "username=x&username%00y=ada", unclear},
	{"", asForm, "", "username=x&[username]=ada", unclear},
	{"", asForm, "", "username[]=ada", unclear},
	{"user.email", asForm, "", "user_email=x&user[email]z=ada", unclear},
	{"user.email", asForm, "", "user_email=x&user" + strings.Repeat("[", 99) + "email]]=ada", unclear},
	{"user.email", asForm, "", "user_email=x&user]email=ada", unclear},
	{"", asMultipart, "", parts(adaPart, "name='username'\r\n\r\nx"), unclear},
	{"", asMultipart, "", parts(adaPart, `name="user\name"`+"\r\n\r\nx"), unclear},
	{"", "", "", "\xff\xfe{\x00&username=x&}\x00", unclear},
	{"", "", "", `{"username": "x", "pad": "&username=ada` + strings.Repeat("&", 10_001) + `"}`, unclear},
	{"", "", "", `{"username": "x", "pad": "a=b;username=ada;"}`, unclear},
	{"", "", "", `{"username": "x", "pad": "&username=ada%&"}`, unclear},
	{"user_name", asForm, "", "user_name=x&user.name=ada", unclear},
	{"", asForm, "", "username=x&a=b;username=ada", unclear},
	{"", asForm, "", "username=ada%", unclear},
	{"", asForm, "", "username=ada%ff", unclear},
	{"", asForm, "", strings.Repeat("&", 20_000) + "username=ada", unclear},
	{"", asMultipart, "", parts(adaPart, "name=username\r\n\r\nx"), unclear},
	{"", asMultipart, "", parts("name=username\r\n\r\nx") + parts(adaPart), unclear},
	{"", asMultipart, "", parts("name=username; name*=utf-8''other\r\n\r\nada"), unclear},
	{"", asMultipart, "", parts("name=other; name=username\r\n\r\nada"), unclear},
	{"", asMultipart, "", parts("name=username; filename=a\r\n\r\nada"), unclear},
	{"", asMultipart, "", parts("name=username\r\nContent-Transfer-Encoding: base64\r\n\r\nYWRh"), unclear},
	{"", asMultipart, "", parts("name=username\r\nContent-Type: text/plain; charset=utf-7\r\n\r\n+AGE-da"), unclear},
	{"", asMultipart, "", strings.TrimSuffix(parts(adaPart), "--B--\r\n"), unclear},
	{"", "multipart/form-data; xboundary=A; boundary=B", "", parts(adaPart), unclear},
	{"", "multipart/form-data", "", parts(adaPart), unclear},
}

func post(body io.Reader, contentType, query string) *http.Request {
	r := httptest.NewRequest(http.MethodPost, "/", body)
	r.Header.Set("Content-Type", contentType)
	r.URL.RawQuery = query
	return r
}

// valueOf also checks that the backend gets the body as it was.
func valueOf(t *testing.T, r *http.Request, name, sent string) string {
	t.Helper()
	field, err := NewField(name)
	if err != nil {
		t.Fatal(err)
	}
	b := Take(r)
	defer b.Release()
	if problem := b.Fill(r, LargestMax, nil); problem != 0 {
		t.Fatal(problem)
	}
	value, problem := b.Value(r, field, LargestMax)
	if passed, err := io.ReadAll(r.Body); err != nil || string(passed) != sent {
		t.Errorf("the backend got %.100q, %v", passed, err)
	}
	return map[Problem]string{0: value, Unclear: unclear}[problem]
}

func TestEveryReadingMustAgree(t *testing.T) {
	for _, c := range cases {
		for _, body := range []io.Reader{strings.NewReader(c.body), iotest.OneByteReader(strings.NewReader(c.body))} {
			if got := valueOf(t, post(body, c.contentType, c.query), cmp.Or(c.field, "username"), c.body); got != c.want {
				t.Errorf("%s ?%s %.200q: got %q; want %q", c.contentType, c.query, c.body, got, c.want)
			}
		}
	}
	for name, values := range map[string][]string{"Content-Encoding": {"gzip"}, "Content-Type": {asForm, asJSON}} {
		r := post(strings.NewReader("username=x"), asForm, "")
		r.Header[name] = values
		if got := valueOf(t, r, "username", "username=x"); got != unclear {
			t.Errorf("with %s %v: got %q", name, values, got)
		}
	}
}

// FuzzValue holds the limiter to what Go's own backends would see, whatever the body claims to be.
func FuzzValue(f *testing.F) {
	for _, c := range cases {
		if len(c.body) < 1000 {
			f.Add(c.contentType, c.query, c.body)
		}
	}
	f.Fuzz(func(t *testing.T, contentType, query, body string) {
		got := valueOf(t, post(iotest.OneByteReader(strings.NewReader(body)), contentType, query), "username", body)
		if got == unclear {
			return
		}
		var decoded struct{ Username string }
		_ = json.NewDecoder(strings.NewReader(body)).Decode(&decoded)
		form, _ := url.ParseQuery(body)
		r := post(strings.NewReader(body), contentType, query)
		seen := append(form["username"], decoded.Username, r.PostFormValue("username"))
		if got != "" {
			seen = append(seen, r.FormValue("username"))
		}
		for _, value := range seen {
			// Go knows no charsets, so it garbles what the limiter decodes.
			if value != "" && value != got && (!strings.ContainsRune(value, utf8.RuneError) || got == "") {
				t.Errorf("the limiter sees %q, and a backend %q", got, value)
			}
		}
	})
}

func endless() io.Reader { return iotest.HalfReader(bytes.NewReader(make([]byte, 3*DefaultMax))) }

func TestALargeBodyIsReadOnlyAsFarAsAZoneNeeds(t *testing.T) {
	stated := post(iotest.ErrReader(errors.New("it was read")), asJSON, "")
	stated.ContentLength = DefaultMax + 1
	if problem := Take(stated).Fill(stated, DefaultMax, nil); problem != TooLarge {
		t.Errorf("a body that says it is too large gives %d", problem)
	}

	r := post(endless(), asJSON, "")
	b := Take(r)
	if problem := b.Fill(r, DefaultMax, nil); problem != TooLarge || len(b.head) != DefaultMax+1 {
		t.Errorf("got %d after %d bytes", problem, len(b.head))
	}
	if b.Fill(r, 3*DefaultMax, nil) != 0 || b.Fill(r, 3*DefaultMax-1, nil) != TooLarge {
		t.Error("a later zone's bound does not apply")
	}
	if n, _ := io.Copy(io.Discard, r.Body); n != 3*DefaultMax || held.Load() != 0 {
		t.Errorf("the backend got %d bytes, and %d are still held", n, held.Load())
	}
}

func TestANodeThatIsFullOfLargeBodiesStillReadsSmallOnes(t *testing.T) {
	held.Add(budget - DefaultMax)
	defer held.Add(DefaultMax - budget)
	r := post(endless(), asJSON, "")
	b := Take(r)
	if problem := b.Fill(r, LargestMax, func() {}); problem != NoRoom {
		t.Errorf("got %d", problem)
	}
	if got := valueOf(t, post(iotest.HalfReader(strings.NewReader("username=ada")), asForm, ""), "username", "username=ada"); got != "ada" {
		t.Errorf("a small body gives %q", got)
	}
	if b.Release(); held.Load() != budget-DefaultMax {
		t.Error("the budget was not given back")
	}
}

func TestBodiesThatCannotBeCutOffLeaveHalfTheBudget(t *testing.T) {
	held.Add(budget / 2)
	defer held.Add(-budget / 2)
	r := post(endless(), asJSON, "")
	b := Take(r)
	defer b.Release()
	if observed, enforced := b.Fill(r, LargestMax, nil), b.Fill(r, LargestMax, func() {}); observed != NoRoom || enforced != 0 {
		t.Errorf("got %d and %d", observed, enforced)
	}
}

func TestABodyHasTenSecondsAndMoreForItsSize(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for length, want := range map[int64]time.Duration{100: 10 * time.Second, -1: 20 * time.Second} {
			stalled, client := io.Pipe()
			r, began := post(stalled, asJSON, ""), time.Now()
			r.ContentLength = length
			if problem := Take(r).Fill(r, DefaultMax, func() { _ = client.Close() }); problem != TooSlow || time.Since(began) != want {
				t.Errorf("got %d after %s", problem, time.Since(began))
			}
		}
	})
}

func TestABodyThatBreaksOffFailsTheBackendToo(t *testing.T) {
	r := post(io.MultiReader(strings.NewReader("username=ada"), iotest.ErrReader(io.ErrUnexpectedEOF)), asForm, "")
	problem := Take(r).Fill(r, DefaultMax, nil)
	if passed, err := io.ReadAll(r.Body); problem != Unclear || string(passed) != "username=ada" || !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("got %d, and then %q and %v", problem, passed, err)
	}
}
