// Package lua embeds the scripts that the Redis store runs. It is not an API:
// the scripts and their arguments change together with that store.
package lua

import _ "embed"

var (
	//go:embed batch.lua
	batch string
	//go:embed log.lua
	log string
	//go:embed counter.lua
	counter string
)

// Log returns the script that runs a batch of operations on logs.
func Log() string { return log + batch }

// Counter returns the script that runs a batch of operations on counters.
func Counter() string { return counter + batch }
