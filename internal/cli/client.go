package cli

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/admin"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/printable"
)

// client talks to one admin endpoint.
type client struct {
	address  string
	others   []string // more addresses, which only top --live takes
	json     bool
	out, err io.Writer
}

// send returns the body of a reply, which the caller must close.
func (c *client) send(method, path, accept string, body io.Reader) (io.ReadCloser, error) {
	// Each request has a transport of its own, so a kept connection would leak.
	response, err := caddycmd.AdminAPIRequest(c.address, method, path, http.Header{"Connection": {"close"}, "Accept": {accept}}, body)
	if err == nil {
		return response.Body, nil
	}
	var failure struct{ Error string }
	status, text, _ := strings.Cut(err.Error(), "{")
	switch {
	case json.Unmarshal([]byte("{"+text), &failure) != nil || failure.Error == "":
		return nil, fmt.Errorf("asking Caddy at %s: %s", c.address, printable.Text(strings.TrimSpace(err.Error())))
	case strings.Contains(status, "HTTP 400"):
		return nil, badRequest(printable.Text(failure.Error))
	}
	return nil, errors.New(printable.Text(failure.Error))
}

// badRequest is the error of arguments that the node cannot use.
type badRequest string

func (b badRequest) Error() string { return string(b) }

func call[Reply any](c *client, method, path string, body io.Reader) (reply Reply, err error) {
	replied, err := c.send(method, path, "application/json", body)
	if err != nil {
		return reply, err
	}
	defer func() { _ = replied.Close() }()
	err = json.NewDecoder(replied).Decode(&reply)
	return reply, err
}

func get[Reply any](c *client, path string) (Reply, error) {
	return call[Reply](c, http.MethodGet, path, nil)
}

func post[Reply, Body any](c *client, path string, body Body) (Reply, error) {
	encoded, _ := json.Marshal(body) // it holds only strings and flags
	return call[Reply](c, http.MethodPost, path, bytes.NewReader(encoded))
}

// scan gets a list that takes a while, and shows a terminal how far it has come. It may
// return part of the list together with an error.
func scan[Item any](c *client, zone, path string) (last admin.Progress[Item], err error) {
	replied, err := c.send(http.MethodGet, route(zone, path), admin.Progressive, nil)
	if err != nil {
		return last, err
	}
	defer func() { _ = replied.Close() }()
	show, erase := c.progressBar("Scanning " + zone)
	defer erase()
	for lines := json.NewDecoder(replied); last.List == nil; {
		if err := lines.Decode(&last); err != nil {
			return last, fmt.Errorf("the scan of %s broke off: %w", zone, err)
		}
		show(last.Done)
	}
	if last.Error != "" {
		return last, errors.New(printable.Text(last.Error))
	}
	return last, nil
}

func (c *client) progressBar(title string) (show func(done float64), erase func()) {
	if !isTerminal(c.err) {
		return func(float64) {}, func() {}
	}
	const steps = 1000
	bar := progressbar.NewOptions(steps, progressbar.OptionSetWriter(c.err), progressbar.OptionSetDescription(printable.Text(title)),
		progressbar.OptionSetWidth(barWidth), progressbar.OptionClearOnFinish())
	// The bar's errors are those of the terminal, which the list will meet too.
	return func(done float64) { _ = bar.Set(int(done * steps)) }, func() { _ = bar.Finish() }
}

func isTerminal(w io.Writer) bool {
	file, _ := w.(*os.File)
	return file != nil && term.IsTerminal(int(file.Fd()))
}

// note tells the operator something beside the output.
func (c *client) note(format string, args ...any) {
	_, _ = fmt.Fprintln(c.err, printable.Text(fmt.Sprintf(format, args...))) // there is nowhere else to say it
}

func route(zone, action string) string {
	return admin.ZonesPath + "/" + url.PathEscape(zone) + "/" + action
}
