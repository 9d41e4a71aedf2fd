// Command caddy is Caddy with its standard modules and sliding_ratelimit.
package main

import (
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	_ "github.com/caddyserver/caddy/v2/modules/standard"

	_ "github.com/caddyslidingratelimit/caddy-sliding-ratelimit"
)

func main() {
	caddycmd.Main()
}
