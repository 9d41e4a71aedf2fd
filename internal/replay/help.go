package replay

const help = `Runs access logs through the keys and algorithms of sliding_ratelimit, on the
logs' own clock. It needs no running server and changes nothing.

Without --rate, it shows each key's busiest second, minute and hour, and the
smallest limits that would leave most keys untouched. With --rate, it shows what
each candidate would have refused, whom, and when. The report begins with what
it left out.

LOGS

It reads Caddy's JSON and console logs, Common and Combined logs, and nginx's
JSON: plain, gzip or zstd, in UTF-8 or UTF-16, in any order and from several
servers. Lines may have the prefixes of journald, syslog, Docker or Kubernetes.
Name the rolled files too: access* matches access.log and access-<time>-size.log.gz.
With no file, or with -, it reads standard input. Lines that hold no request or
are over 1 MiB are skipped and counted. Unpack a file from zstd --long=28 or more
in a pipe. Memory grows with the keys, and not the lines.

In nginx's JSON, name each field after its variable. It needs remote_addr, and
msec, time_iso8601 or time_local. It also reads request (or request_method,
server_protocol, request_uri, uri, args, query_string), host (or http_host,
server_name), request_time, remote_user, and headers such as http_x_api_key.

KEYS

A key can use what the log has. Common and Combined logs have only the headers
Referer, User-Agent and X-Forwarded-For, and the host if a line begins with it.
Caddy logs Authorization and cookies only with log_credentials. For any other
value, add a field with log_append and use {vars.<field>}. A client that is
logged as a host name is a key of that name, and ip_mask makes one key of a network.

With --trusted-proxies, a request from one of those counts under the first address
in X-Forwarded-For, which a client can forge. A client_ip that Caddy has found
already is kept.

TIME

A line is written when its request ends, so replay subtracts the duration and
restores the order within --horizon, holding 500,000 requests at most. Later lines
are left out and reported. Times without a zone are UTC. Common and Combined logs
have whole seconds, so windows of a few seconds come out rough.

WHAT IT CANNOT KNOW

The log has no client that backs off, no rewrite, and no request that was lost to
log_skip or sampling. A request that two logs record counts twice. Each costs 1, and
none waits or holds a slot. Candidates have the default max_entries, and never run
out of memory. Two suggested limits together can touch more keys than either alone.

JSON

  requests, keys, from, to     what was replayed
  skipped, skips               lines skipped; reason, lines and first for each reason
  filtered, missing_key,       requests that did not match, lacked the key, had it
  redacted_key, late,          redacted, or came late
  first_late
  notes                        remarks for people to read
  peaks                        for each window: p50, p90, p99, p99_9, max, busiest_key,
                               and a histogram of from, to and keys
  candidates                   for each rate and algorithm: refused, keys_refused,
                               top_keys, and a timeline of start, step and refused
  candidates[].versus_log      under --algorithm both: differing, only_log_refused,
                               only_counter_refused and worst_overshoot`

const examples = `  caddy sliding-ratelimit replay access*
  caddy sliding-ratelimit replay --rate 100/1m --rate 10/1s,300/1m access*
  caddy sliding-ratelimit replay --rate 100/1m --trusted-proxies private_ranges access*
  caddy sliding-ratelimit replay --key '{header.X-Api-Key}' --path '/api/*' access*
  journalctl -u caddy | caddy sliding-ratelimit replay --rate 100/1m --algorithm both`
