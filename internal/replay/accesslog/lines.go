package accesslog

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	maxLine    = 1 << 20
	bufferSize = 64 << 10

	// maxWindow bounds the memory that a zstd file can ask for. The zstd program has the same default.
	maxWindow = 128 << 20
)

var errWindow = fmt.Errorf("its zstd window is over %d MiB and would take as much memory; "+
	"pipe this file through zstd -dc --long=31, or compress it without --long", maxWindow>>20)

// lines splits a stream into lines of UTF-8. It tells compression and encoding
// from the content, since names mislead and standard input has none.
type lines struct {
	in      *bufio.Reader
	long    []byte // a line that does not fit the buffer
	release func()
}

func newLines(raw io.Reader) (*lines, error) {
	l := &lines{in: buffered(raw), release: func() {}}
	if err := l.decompress(); err != nil {
		return nil, err
	}
	l.decode()
	l.in = buffered(&newlineReader{reader: l.in})
	return l, nil
}

// buffered returns a reader that repeats its first error. bufio alone would report the error to one
// Peek and then forget it.
func buffered(r io.Reader) *bufio.Reader {
	return bufio.NewReaderSize(&stickyReader{reader: r}, bufferSize)
}

type stickyReader struct {
	reader io.Reader
	err    error
}

func (s *stickyReader) Read(p []byte) (n int, err error) {
	if s.err == nil {
		n, s.err = s.reader.Read(p)
	}
	return n, s.err
}

// newlineReader turns each CR and CRLF into LF, since one file may mix them.
type newlineReader struct {
	reader  io.Reader
	afterCR bool
}

func (r *newlineReader) Read(p []byte) (int, error) {
	n, err := r.reader.Read(p)
	if !r.afterCR && bytes.IndexByte(p[:n], '\r') < 0 {
		return n, err
	}
	kept := p[:0]
	for _, b := range p[:n] {
		switch {
		case b == '\r':
			kept = append(kept, '\n')
		case b != '\n' || !r.afterCR:
			kept = append(kept, b)
		}
		r.afterCR = b == '\r'
	}
	return len(kept), err
}

func (l *lines) startsWith(magic string) bool {
	head, _ := l.in.Peek(len(magic))
	return string(head) == magic
}

// otherArchives gives the program that unpacks each.
var otherArchives = map[string]string{"BZh": "bzcat", "\xfd7zXZ": "xzcat", "PK\x03\x04": "unzip -p", "\x04\x22\x4d\x18": "lz4cat"}

func (l *lines) decompress() error {
	switch {
	case l.startsWith("\x1f\x8b"):
		unpacked, err := gzip.NewReader(l.in)
		if err != nil {
			return fmt.Errorf("damaged gzip header: %w", err)
		}
		l.in = buffered(unpacked)
	case l.startsWith("\x28\xb5\x2f\xfd"), l.startsWith("\x50\x2a\x4d\x18"): // pzstd starts with a frame to skip
		unpacked, err := zstd.NewReader(l.in, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindow))
		if err != nil {
			return err
		}
		l.in, l.release = buffered(unpacked), unpacked.Close
	}
	for magic, program := range otherArchives {
		if l.startsWith(magic) {
			return fmt.Errorf("only gzip and zstd are unpacked; pipe this file through %s", program)
		}
	}
	return nil
}

// decode knows UTF-16 by its byte-order mark or, as logs start with ASCII, by
// every other byte being zero.
func (l *lines) decode() {
	head, _ := l.in.Peek(4)
	if len(head) < 4 {
		return
	}
	zero := [4]bool{head[0] == 0, head[1] == 0, head[2] == 0, head[3] == 0}
	var order unicode.Endianness
	switch {
	case l.startsWith("\xff\xfe"), zero == [4]bool{false, true, false, true}:
		order = unicode.LittleEndian
	case l.startsWith("\xfe\xff"), zero == [4]bool{true, false, true, false}:
		order = unicode.BigEndian
	default:
		return
	}
	l.in = buffered(transform.NewReader(l.in, unicode.UTF16(order, unicode.UseBOM).NewDecoder()))
}

// next returns a line that is valid until the next call, or errTooLong for one
// that it dropped, or io.EOF after the last.
func (l *lines) next() ([]byte, error) {
	line, err := l.in.ReadSlice('\n')
	if errors.Is(err, bufio.ErrBufferFull) {
		l.long = append(l.long[:0], line...)
		for errors.Is(err, bufio.ErrBufferFull) {
			line, err = l.in.ReadSlice('\n')
			if len(l.long) <= maxLine+len("\n") {
				l.long = append(l.long, line...)
			}
		}
		line = l.long
	}
	switch {
	case errors.Is(err, zstd.ErrWindowSizeExceeded), errors.Is(err, zstd.ErrDecoderSizeExceeded):
		return nil, errWindow
	case err != nil && (!errors.Is(err, io.EOF) || len(line) == 0):
		return nil, err
	case len(bytes.TrimSuffix(line, []byte("\n"))) > maxLine:
		return nil, errTooLong
	}
	return line, nil
}
