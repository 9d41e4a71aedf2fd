package accesslog

import (
	"net/url"
	"strconv"
	"strings"
	"time"
)

// nginxLine is a JSON object whose members are named after nginx's variables.
type nginxLine struct{ members object }

// get returns the first of the variables that has a value. nginx writes an
// unset one as "" under escape=json, and as "-" otherwise.
func (l nginxLine) get(names ...string) string {
	for _, name := range names {
		if value := text(l.members.get(name)); value != "" && value != "-" {
			return value
		}
	}
	return ""
}

// time prefers the one variable that has milliseconds.
func (l nginxLine) time() string { return l.get("msec", "time_iso8601", "time_local") }

func (l nginxLine) isAccessEntry() bool { return l.members.has("remote_addr") && l.time() != "" }

func (p *parser) parseNginx(line nginxLine) (Entry, error) {
	entry := Entry{Host: line.get("host", "http_host", "server_name"), User: line.get("remote_user")}
	if err := entry.setClient(text(line.members.get("remote_addr"))); err != nil {
		return Entry{}, err
	}
	entry.setForwarded(line.get("http_x_forwarded_for"))
	if !p.times.readText(&entry, line.time()) {
		return Entry{}, unknownTime(line.time())
	}
	if err := line.readRequest(&entry); err != nil {
		return Entry{}, err
	}
	if err := line.readDuration(&entry); err != nil {
		return Entry{}, err
	}

	entry.Headers = make([][]string, len(p.Headers))
	for i, name := range p.Headers {
		if value := line.get("http_" + strings.ToLower(strings.ReplaceAll(name, "-", "_"))); value != "" {
			entry.Headers[i] = []string{value}
		}
	}
	for _, name := range p.Fields {
		entry.Fields = append(entry.Fields, line.get(name))
	}
	return entry, nil
}

func (l nginxLine) readRequest(entry *Entry) error {
	if l.members.has("request") {
		return entry.setRequest(l.get("request"))
	}
	entry.Method, entry.URI, entry.Proto = l.get("request_method"), l.get("request_uri"), l.get("server_protocol")
	if entry.Method == "" && l.members.has("request_method") {
		return errNotHTTP
	}
	if entry.URI == "" { // nginx has decoded $uri
		entry.URI = (&url.URL{Path: l.get("uri"), RawQuery: l.get("args", "query_string")}).String()
	}
	return nil
}

// readDuration takes no unit from the options, since $request_time is always in seconds.
func (l nginxLine) readDuration(entry *Entry) error {
	value := l.get("request_time")
	if value == "" {
		return nil
	}
	seconds, err := strconv.ParseFloat(value, 64)
	if err != nil {
		return errDuration.with(value)
	}
	return entry.setDuration(seconds, time.Second)
}
