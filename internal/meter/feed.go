package meter

import (
	"io"
	"iter"
)

// feed hands bytes that are pushed to a decoder that pulls its input. The decoder runs
// as a coroutine, which each Write resumes until it has taken all that was written.
type feed struct {
	unread []byte
	resume func() (struct{}, bool)
	stop   func()
}

// start must be followed by stop, at which the decoder finds the end of its input.
func (f *feed) start(decode func(io.Reader)) {
	f.resume, f.stop = iter.Pull(func(awaitWrite func(struct{}) bool) {
		decode(readerFunc(func(p []byte) (int, error) {
			for len(f.unread) == 0 {
				if !awaitWrite(struct{}{}) {
					return 0, io.EOF
				}
			}
			n := copy(p, f.unread)
			f.unread = f.unread[n:]
			return n, nil
		}))
	})
}

// Write takes the next part, and keeps none of it.
func (f *feed) Write(part []byte) {
	f.unread = part
	f.resume()
	f.unread = nil
}

type readerFunc func(p []byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }
