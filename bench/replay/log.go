package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"time"
)

// The traffic is the same at any length: a longer log covers more time.
const (
	clients           = 20_000
	requestsPerSecond = 200
)

// line is an entry as Caddy writes it for a browser's request over TLS.
const line = `{"level":"info","ts":%d.%06d,"logger":"http.log.access.log0","msg":"handled request",` +
	`"request":{"remote_ip":"10.0.%d.%d","remote_port":"%d","client_ip":"10.0.%[3]d.%[4]d","proto":"HTTP/2.0","method":"GET",` +
	`"host":"example.com","uri":"/api/items/%[6]d","headers":{"User-Agent":["Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0"],` +
	`"Accept":["*/*"],"Accept-Encoding":["gzip, br, zstd"]},"tls":{"resumed":false,"version":772,"cipher_suite":4865,"proto":"h2","server_name":"example.com"}},` +
	`"bytes_read":0,"user_id":"","duration":%d.%06d,"size":%d,"status":200,"resp_headers":{"Server":["Caddy"],"Content-Type":["application/json"]}}` + "\n"

// writeLog writes the same lines on every call. A few clients send most of the
// requests, and durations differ, so the lines are not in the order of their starts.
func writeLog(out io.Writer, lines int) error {
	random := rand.New(rand.NewPCG(1, 2))
	popularity := rand.NewZipf(random, 1.1, 5, clients-1)
	buffer := bufio.NewWriterSize(out, 64<<10)
	micros := time.Date(2026, time.January, 1, 0, 0, 0, 0, time.UTC).UnixMicro()
	for range lines {
		micros += int64(random.ExpFloat64() * 1e6 / requestsPerSecond)
		client, duration := popularity.Uint64(), 50+int64(random.ExpFloat64()*80_000)
		_, err := fmt.Fprintf(buffer, line, micros/1e6, micros%1e6, client/256, client%256, 32768+random.IntN(28000),
			random.IntN(100_000), duration/1e6, duration%1e6, random.IntN(20_000))
		if err != nil {
			return err
		}
	}
	return buffer.Flush()
}

func saveLog(path string, lines int) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(writeLog(file, lines), file.Close())
}
