package meter

import (
	"bufio"
	"bytes"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/body"
)

const (
	bytesPerToken = 4
	fileTokens    = 1000

	// A file is a text of base64 with at least shortestFile bytes, which may follow the head of a data URL.
	shortestFile, longestURLHead = 64, 128

	// mostDecoded bounds the work that a small compressed body can cause.
	mostDecoded = 256 << 20
)

// Prompt stands in for a request's body, and estimates its tokens as it passes. It is safe
// for concurrent use, since a proxy reads the body on a goroutine of its own.
type Prompt struct {
	io.ReadCloser

	mu           sync.Mutex
	passed       bool
	raw, decoded promptText
	decoder      *feed // nil unless the body is compressed
	ended        bool
}

// WatchPrompt replaces the request's body, if it has one. End the Prompt once the request has been served.
func WatchPrompt(r *http.Request) *Prompt {
	p := &Prompt{ReadCloser: r.Body}
	if r.Body == nil || r.ContentLength == 0 || r.Method == http.MethodConnect {
		return p
	}
	// JSON that cannot be decoded here costs its bytes as they are.
	if r.Header.Get("Content-Encoding") != "" && strings.Contains(r.Header.Get("Content-Type"), "json") {
		p.raw.begun, p.raw.isJSON = true, true
	}
	if decode := body.DecoderOf(r.Header); decode != nil {
		p.decoder = new(feed)
		p.decoder.start(func(compressed io.Reader) {
			if decoded, err := decode(bufio.NewReader(compressed)); err == nil {
				_, _ = io.CopyN(&p.decoded, decoded, mostDecoded)
				_ = decoded.Close()
			}
		})
	}
	r.Body = p
	return p
}

func (p *Prompt) Read(buffer []byte) (int, error) {
	n, err := p.ReadCloser.Read(buffer)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.passed = p.passed || n > 0
	if p.ended {
		return n, err
	}
	_, _ = p.raw.Write(buffer[:n])
	if p.decoder != nil {
		if p.decoder.Write(buffer[:n]); err != nil {
			p.decoder.stop() // frees its window, since the reply may take minutes
		}
	}
	return n, err
}

// End returns the tokens of as much JSON as has passed, and whether any of the body has. A nil Prompt has none.
func (p *Prompt) End() (tokens int64, passed bool) {
	if p == nil {
		return 0, false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ended = true; p.decoder != nil {
		p.decoder.stop()
	}
	if p.decoded.begun {
		return p.decoded.tokens(), p.passed
	}
	return p.raw.tokens(), p.passed
}

// promptText counts the bytes of JSON apart from its inline files. The JSON decoder would hold each file whole.
type promptText struct {
	bytes, files  int64
	begun, isJSON bool

	inString, escaped bool
	inFileField       bool // the last name was one of fileFields

	// These are of the string that is being read, or else of the last.
	start    [16]byte
	length   int64
	isBase64 bool
	last     byte
}

func (t *promptText) tokens() int64 {
	if !t.isJSON {
		return 0
	}
	return (t.bytes+bytesPerToken-1)/bytesPerToken + t.files*fileTokens
}

func (t *promptText) Write(part []byte) (int, error) {
	n := len(part)
	t.bytes += int64(n)
	if !t.begun {
		part = bytes.TrimLeft(part, " \t\r\n\xef\xbb\xbf")
		t.begun, t.isJSON = len(part) > 0, len(part) > 0 && (part[0] == '{' || part[0] == '[')
	}
	for t.isJSON && len(part) > 0 {
		if t.inString {
			part = t.readString(part)
			continue
		}
		switch part[0] {
		case '"':
			t.inString, t.length, t.last, t.isBase64 = true, 0, 0, t.inFileField
		case ':':
			t.inFileField = t.length < int64(len(t.start)) && slices.Contains(fileFields, string(t.start[:t.length]))
		}
		part = part[1:]
	}
	return n, nil
}

// readString takes text up to the next quote, and returns the rest.
func (t *promptText) readString(part []byte) (rest []byte) {
	text, rest, atQuote := bytes.Cut(part, []byte(`"`))
	if t.length < int64(len(t.start)) {
		copy(t.start[t.length:], text)
	}
	for i := 0; t.isBase64 && i < len(text); i++ {
		b, at := text[i], t.length+int64(i)
		inURLHead := at >= int64(len("data")) && at < longestURLHead && b != ' ' && bytes.HasPrefix(t.start[:], []byte("data:"))
		t.isBase64, t.last = (inBase64[b] || inURLHead) && (t.last != '\\' || b != 'u'), b
	}
	t.length += int64(len(text))

	backslashes := len(text) - len(bytes.TrimRight(text, `\`))
	t.escaped = backslashes%2 == 1 != (t.escaped && backslashes == len(text))
	switch {
	case !atQuote:
	case t.escaped:
		t.escaped, t.isBase64 = false, false
	default:
		if t.inString = false; t.isBase64 && t.length >= shortestFile {
			t.bytes, t.files = t.bytes-t.length, t.files+1
		}
	}
	return rest
}

// inBase64 has both alphabets, and the backslash of an escaped slash or line end.
var inBase64 = func() (set [256]bool) {
	for _, b := range []byte(`ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/-_=\`) {
		set[b] = true
	}
	return set
}()
