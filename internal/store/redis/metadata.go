package redis

import (
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// isGet reports whether the operation needs no script. Nodes poll the overrides' index this way.
func isGet(meta *store.MetadataOp) bool {
	return len(meta.Names) == 1 && len(meta.Writes) == 0 && !meta.Timed
}

// metadataArguments returns a GET, or what lua/metadata.lua takes.
func (b *backend) metadataArguments(op *store.Op) []any {
	meta := op.Metadata
	if isGet(meta) {
		return []any{"get", b.metadataName(meta.Names[0], op)}
	}
	args := []any{"eval", b.metadataScript, len(meta.Names)}
	for _, name := range meta.Names {
		args = append(args, b.metadataName(name, op))
	}
	args = append(args, b.scriptClock(), flag(meta.Guarded), meta.Expected)
	for _, w := range meta.Writes {
		args = append(args, w.Text, w.Life)
	}
	return args
}

func readMetadata(call *shared.Call, reply any) error {
	meta, result := call.Op.Metadata, &call.Result
	if isGet(meta) {
		text, _ := reply.(string)
		result.Texts = []string{text}
		return nil
	}
	elements, _ := reply.([]any)
	if len(meta.Writes) > 0 && len(elements) != 2 || len(meta.Writes) == 0 && len(elements) != 1+len(meta.Names) {
		return errBadReply
	}
	result.Clock, _ = elements[0].(int64)
	if len(meta.Writes) > 0 {
		result.OK = elements[1] == int64(1)
		return nil
	}
	result.Texts = make([]string, len(meta.Names))
	for i := range result.Texts {
		result.Texts[i], _ = elements[1+i].(string)
	}
	return nil
}
