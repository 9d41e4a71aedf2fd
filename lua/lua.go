// Package lua embeds the scripts that the Redis store runs. It is not an API:
// the scripts and their arguments change together with that store.
//
// An algorithm's script is these files in a row:
//
//	wire.lua              the arguments and the reply
//	log.lua, counter.lua  the stored layout, and the usual take
//	*_ledger.lua          every other thing that can be done to a key
//	bans.lua              a key's history of bans, and its address
//	operations.lua        what each operation asks of that ledger
//	inflight.lua          the in-flight records of pending charges and slots, beside the key
//	main.lua              the loop over the keys, and the commit record
//
// Redis makes a script's functions anew at each call. So the parts that most
// calls have no use for become the bodies of functions, as Lua's require would
// make them, and each runs only when a key needs it.
package lua

import "embed"

//go:embed *.lua
var files embed.FS

// Log returns the script that runs a batch of operations on logs.
func Log() string { return script(join("log.lua"), join("log_entries.lua", "log_ledger.lua")) }

// Counter returns the script that runs a batch of operations on counters.
func Counter() string { return script(join("counter.lua"), join("counter_ledger.lua")) }

// Metadata returns the script that reads or writes metadata. It stands alone.
func Metadata() string { return join("metadata.lua") }

// Resolve returns the script that reads a commit record. It stands alone.
func Resolve() string { return join("resolve.lua") }

func script(usual, ledger string) string {
	return join("wire.lua") + usual +
		"local function require_operations()\n" + ledger + join("bans.lua", "operations.lua") + "end\n" +
		"local function require_in_flight()\n" + join("inflight.lua") + "end\n" +
		join("main.lua")
}

func join(names ...string) (text string) {
	for _, name := range names {
		content, _ := files.ReadFile(name) // embedded, so it is there
		text += string(content)
	}
	return text
}
