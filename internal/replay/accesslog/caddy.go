package accesslog

import (
	"bytes"
	"cmp"
	"net"
	"slices"
	"strings"

	"github.com/go-faster/jx"
)

const accessLogger = "http.log.access"

// parseCaddy reads both of Caddy's formats. The console format is the JSON one
// with the time, level, logger and message as columns before the object.
func (p *parser) parseCaddy(prefix []byte, record *record) (Entry, error) {
	columns, _, console := bytes.Cut(prefix, []byte(accessLogger))
	if !record.hasCaddyRequest() || !console && !isAccessEntry(record) {
		return Entry{}, whyNoEntry(prefix, record)
	}

	request := record.request
	entry := Entry{
		RemoteIP: text(request.get("remote_ip")),
		Method:   text(request.get("method")),
		Host:     text(request.get("host")),
		URI:      text(request.get("uri")),
		Proto:    text(request.get("proto")),
		User:     text(record.get("user_id")),
	}
	if entry.RemoteIP == "" { // before Caddy 2.5
		entry.RemoteIP, _, _ = net.SplitHostPort(text(request.get("remote_addr")))
	}
	entry.ClientIP = cmp.Or(text(request.get("client_ip")), entry.RemoteIP)
	entry.setForwarded(strings.Join(headerValues(record.headers, forwardedFor), ","))
	for _, name := range p.Headers {
		entry.Headers = append(entry.Headers, headerValues(record.headers, name))
	}
	for _, name := range p.Fields {
		entry.Fields = append(entry.Fields, text(record.get(name)))
	}

	var err error
	if console {
		err = p.readConsoleTime(&entry, string(columns))
	} else {
		err = p.readJSONTime(&entry, record)
	}
	if err != nil {
		return Entry{}, err
	}
	err = p.readDuration(&entry, record.get("duration"))
	return entry, err
}

// isAccessEntry tells access log entries from the errors and proxy messages
// that repeat their request, and would make it count twice.
func isAccessEntry(record *record) bool {
	if logger := unquote(record.get("logger")); logger != nil {
		return bytes.HasPrefix(logger, []byte(accessLogger))
	}
	// The logger's name was renamed with name_key, or left out.
	if string(unquote(record.get("msg"))) == "handled request" {
		return true
	}
	caddysRequest := record.request.has("uri") || record.request.has("remote_ip")
	return caddysRequest && record.has("status") && !record.has("err_id") && !record.has("upstream")
}

// whyNoEntry tells Caddy's other messages from the JSON of other programs.
func whyNoEntry(prefix []byte, record *record) reason {
	if record.has("ts") || record.has("logger") || len(unquote(record.get("msg"))) > 0 || logLevel.Match(prefix) {
		return errOtherLog
	}
	return errUnknown
}

func (p *parser) readJSONTime(entry *Entry, record *record) error {
	if ts := record.get("ts"); ts != nil {
		if !p.times.readValue(entry, ts) {
			return unknownTime(text(ts))
		}
		return nil
	}
	// With time_key, the time may have any name.
	for _, m := range record.object {
		if !slices.Contains([]string{"bytes_read", "duration", "size", "user_id"}, string(m.name)) && p.times.readValue(entry, m.value) {
			return nil
		}
	}
	return errNoTime
}

// maxTimeFields is the most words in a time, as in "Mon, 02 Jan 2006 15:04:05 MST".
const maxTimeFields = 6

// readConsoleTime looks from the right, since a prefix may hold a time of its
// own, and goes by words, since journald and syslog do not keep the tabs.
func (p *parser) readConsoleTime(entry *Entry, columns string) error {
	words := splitWords(columns)
	if len(words) < 2 {
		return errNoTime
	}
	words = words[:len(words)-1] // the level
	endsInTime := func(n int) bool {
		return n <= len(words) && p.times.readText(entry, strings.Join(words[len(words)-n:], " "))
	}
	if endsInTime(p.timeFields) {
		return nil
	}
	for n := maxTimeFields; n > 0; n-- {
		if endsInTime(n) {
			p.timeFields = n
			return nil
		}
	}
	return unknownTime(strings.Join(words, " "))
}

func headerValues(headers object, name string) (values []string) {
	for _, header := range headers {
		switch {
		case len(header.name) != len(name) || !strings.EqualFold(string(header.name), name):
		case header.value.Type() == jx.Array:
			_ = jx.DecodeBytes(header.value).Arr(func(d *jx.Decoder) error { // it was checked with its line
				item, err := d.Raw()
				values = append(values, text(bytes.TrimSpace(item)))
				return err
			})
		default: // as a log filter leaves it
			values = append(values, text(header.value))
		}
	}
	return values
}
