package accesslog

import (
	"bytes"
	"net"
	"net/netip"
	"strconv"
	"strings"
)

// cutCommonTime splits a Common or Combined line around its time:
//
//	client ident user [time] "request" status size "referer" "user agent"
func cutCommonTime(line []byte) (before, stamp, after []byte, found bool) {
	end := bytes.Index(line, []byte(`] "`))
	start := bytes.LastIndex(line[:max(end, 0)], []byte(" ["))
	if start < 0 || !bytes.Contains(line[start:end], []byte(":")) {
		return nil, nil, nil, false
	}
	return line[:start], line[start+len(" [") : end], line[end+len("] "):], true
}

func (p *parser) parseCommon(before, stamp string, after []byte) (Entry, error) {
	entry := Entry{Headers: make([][]string, len(p.Headers)), Fields: make([]string, len(p.Fields))}
	if err := readClient(&entry, splitWords(before)); err != nil {
		return Entry{}, err
	}
	if !p.times.readText(&entry, stamp) {
		return Entry{}, unknownTime(stamp)
	}

	quoted, complete := quotedFields(after)
	if !complete {
		return Entry{}, errCutOff
	}
	// What a server could not read as a request reaches no limiter.
	request := strings.Fields(quoted[0])
	if len(request) != 3 || !strings.HasPrefix(request[2], "HTTP/") {
		return Entry{}, errNotHTTP
	}
	entry.Method, entry.URI, entry.Proto = request[0], request[1], request[2]

	for i, name := range p.Headers {
		if at := combinedHeaders[name]; at > 0 && at < len(quoted) && quoted[at] != "-" {
			entry.Headers[i] = []string{quoted[at]}
		}
	}
	return entry, nil
}

// combinedHeaders gives places among the quoted fields. The last is what the
// format in nginx's stock configuration adds.
var combinedHeaders = map[string]int{"Referer": 1, "User-Agent": 2, "X-Forwarded-For": 3}

// readClient finds the client among the words before the time. A prefix may
// come before it, and a user's name may have spaces.
func readClient(entry *Entry, words []string) error {
	if len(words) < 3 {
		return errUnknown
	}
	client := len(words) - 3
	for i := range client {
		if words[i+1] == "-" && isAddress(words[i]) {
			client = i
			break
		}
	}
	if !isAddress(words[client]) {
		return errClient.with(words[client])
	}
	entry.ClientIP, entry.RemoteIP = words[client], words[client]
	if user := strings.Join(words[client+2:], " "); user != "-" && user != `""` {
		entry.User = user
	}
	if client > 0 { // Apache's vhost_combined starts with host:port
		if host, port, _ := net.SplitHostPort(words[client-1]); host != "" && port != "" && strings.Trim(port, "0123456789") == "" {
			entry.Host = words[client-1]
		}
	}
	return nil
}

func isAddress(text string) bool {
	_, err := netip.ParseAddr(text)
	return err == nil
}

// quotedFields returns the fields in quotes, with the escapes of nginx and
// Apache undone. The text starts with one, and is complete if each of them ends
// and a status follows the first.
func quotedFields(text []byte) (fields []string, complete bool) {
	for {
		_, rest, found := bytes.Cut(text, []byte(`"`))
		if !found {
			return fields, true
		}
		field, rest, closed := cutQuoted(rest)
		if !closed || fields == nil && len(rest) < len(" 200") {
			return nil, false
		}
		fields, text = append(fields, field), rest
	}
}

func cutQuoted(text []byte) (field string, rest []byte, closed bool) {
	var unescaped []byte
	for {
		i := bytes.IndexAny(text, `"\`)
		switch {
		case i < 0:
			return "", nil, false
		case text[i] == '"':
			return string(unescaped) + string(text[:i]), text[i+1:], true
		}
		escape := string(text[i:min(len(text), i+len(`\xFF`))])
		char, _, tail, err := strconv.UnquoteChar(escape, '"')
		if err != nil {
			char, tail = '\\', escape[1:]
		}
		unescaped = append(append(unescaped, text[:i]...), byte(char))
		text = text[i+len(escape)-len(tail):]
	}
}
