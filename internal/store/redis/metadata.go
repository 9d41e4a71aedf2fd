package redis

import (
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// isGet reports whether the operation needs no script. Nodes poll the overrides' index this way.
func isGet(n *store.MetadataOp) bool { return len(n.Names) == 1 && len(n.Writes) == 0 && !n.Timed }

// metadataArguments returns a GET, or what lua/metadata.lua takes.
func (b *backend) metadataArguments(op *store.Op) []any {
	n := op.Metadata
	if isGet(n) {
		return []any{"get", b.metadataName(n.Names[0], op)}
	}
	args := []any{"eval", b.metadataScript, len(n.Names)}
	for _, name := range n.Names {
		args = append(args, b.metadataName(name, op))
	}
	args = append(args, b.scriptClock(), flag(n.Guarded), n.Expected)
	for _, w := range n.Writes {
		args = append(args, w.Text, w.Life)
	}
	return args
}

func readMetadata(call *shared.Call, reply any) error {
	n, result := call.Op.Metadata, &call.Result
	if isGet(n) {
		text, _ := reply.(string)
		result.Texts = []string{text}
		return nil
	}
	elements, _ := reply.([]any)
	if len(n.Writes) > 0 && len(elements) != 2 || len(n.Writes) == 0 && len(elements) != 1+len(n.Names) {
		return errBadReply
	}
	result.Clock, _ = elements[0].(int64)
	if len(n.Writes) > 0 {
		result.OK = elements[1] == int64(1)
		return nil
	}
	result.Texts = make([]string, len(n.Names))
	for i := range result.Texts {
		result.Texts[i], _ = elements[1+i].(string)
	}
	return nil
}
