package meter

import (
	"bytes"
	"compress/gzip"
	"compress/zlib"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/klauspost/compress/zstd"
)

// estimate also checks that the body passes unchanged.
func estimate(t *testing.T, sent []byte, encoding string, split func(io.Reader) io.Reader) int64 {
	t.Helper()
	r := httptest.NewRequest(http.MethodPost, "/", split(bytes.NewReader(sent)))
	r.Header.Set("Content-Encoding", encoding)
	p := WatchPrompt(r)
	if passed, err := io.ReadAll(r.Body); err != nil || !bytes.Equal(passed, sent) {
		t.Fatalf("the upstream got %.100q, %v", passed, err)
	}
	tokens, _ := p.End()
	return tokens
}

var file = strings.Repeat("iVBORw0K", 50)

var prompts = []struct {
	body  string
	files []string
}{
	{` {"messages": [{"content": "Hello, \"you\" \\"}]}`, nil},
	{`{"image_url": {"url": "data:image/png;base64,` + file + `"}}`, []string{"data:image/png;base64," + file}},
	{`{"a": "\\", "source": {"data": "` + file + `\/=="}}`, []string{file + `\/==`}},
	{`{"images": ["` + file + `", "` + file + `"], "prompt": "` + file + `"}`, []string{file, file}},
	{`{"content": "data:image/png;base64,` + file + `"}`, nil},
	{`{"content": "\", \"data\": \"` + file + `"}`, nil},
	{`{"url": "data:image/png;base64,` + file + ` and now the real prompt"}`, nil},
	{`{"data": "` + strings.Repeat(`\u4e2d`, 50) + `"}`, nil},
	{`{"url": "https://example.com/` + file + `", "data": "short"}`, nil},
}

func TestAPromptIsATokenForFourBytesAndAThousandForAFile(t *testing.T) {
	for _, c := range prompts {
		want := int64((len(c.body)-len(strings.Join(c.files, ""))+3)/4 + 1000*len(c.files))
		for _, encoding := range []string{"", "gzip", "deflate", "zstd"} {
			var sent bytes.Buffer
			compressor, _ := zstd.NewWriter(&sent)
			w := map[string]io.WriteCloser{"gzip": gzip.NewWriter(&sent), "deflate": zlib.NewWriter(&sent), "zstd": compressor}[encoding]
			if w == nil {
				sent.WriteString(c.body)
			} else if _, err := io.WriteString(w, c.body); err != nil || w.Close() != nil {
				t.Fatal(err)
			}
			for _, split := range []func(io.Reader) io.Reader{iotest.OneByteReader, iotest.DataErrReader} {
				if got := estimate(t, sent.Bytes(), encoding, split); got != want {
					t.Errorf("%s %.60s: got %d; want %d", encoding, c.body, got, want)
				}
			}
		}
	}
	if got := estimate(t, []byte(`{"a": "`+file+`"} `), "gzip", iotest.HalfReader); got != 103 {
		t.Errorf("JSON that only claims to be compressed has %d tokens", got)
	}
	if got := estimate(t, []byte("--boundary\r\n"+file), "", iotest.HalfReader); got != 0 {
		t.Errorf("an upload that is not JSON has %d tokens", got)
	}
}

// FuzzPrompt splits its input at every byte, and hides it in a text, where it must cost its length.
func FuzzPrompt(f *testing.F) {
	for _, c := range prompts {
		f.Add([]byte(c.body))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		if whole, split := estimate(t, body, "", iotest.DataErrReader), estimate(t, body, "", iotest.OneByteReader); whole != split {
			t.Fatalf("whole it gives %d, and split %d", whole, split)
		}
		estimate(t, body, "gzip", iotest.HalfReader)
		asText, _ := json.Marshal(map[string]string{"content": string(body)})
		if got := estimate(t, asText, "", iotest.HalfReader); got != int64(len(asText)+3)/4 {
			t.Fatalf("as a text of %d bytes it gives %d", len(asText), got)
		}
	})
}
