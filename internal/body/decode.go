package body

import (
	"compress/gzip"
	"compress/zlib"
	"io"
	"net/http"
	"strings"

	"github.com/klauspost/compress/zstd"
)

// largestWindow is what RFC 9659 allows zstd in HTTP.
const largestWindow = 8 << 20

// Decoder undoes a Content-Encoding. It reads only when it is read from.
type Decoder func(io.Reader) (io.ReadCloser, error)

// DecoderOf returns nil for a body that is not compressed, or is in another way than gzip, deflate or zstd.
func DecoderOf(h http.Header) Decoder {
	switch strings.ToLower(strings.Join(h["Content-Encoding"], ",")) {
	case "gzip", "x-gzip":
		return func(r io.Reader) (io.ReadCloser, error) { return gzip.NewReader(r) }
	case "deflate":
		return zlib.NewReader
	case "zstd":
		return func(r io.Reader) (io.ReadCloser, error) {
			decoder, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(largestWindow))
			if err != nil {
				return nil, err
			}
			return decoder.IOReadCloser(), nil
		}
	}
	return nil
}
