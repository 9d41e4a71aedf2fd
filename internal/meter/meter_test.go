package meter

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"runtime"
	"slices"
	"strings"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func events(data ...string) string { return "data: " + strings.Join(data, "\n\ndata: ") + "\n\n" }

var long = strings.Repeat(`é\"usage\": `, 1000)

// Each reply wants its usage, and how many of its events that does not cover.
var replies = []struct{ name, fields, body, want string }{
	{"chat", "", `{"choices": [{"message": {"content": "hi"}, "finish_reason": "stop"}], "usage": {"prompt_tokens": 9, "completion_tokens": 12, "total_tokens": 21}}`, "21, final"},
	{"chat, streamed", "", events(`{"choices": [{"delta": {}}], "usage": null}`, `{"choices": [], "usage": {"total_tokens": 21}}`, "[DONE]"), "21, final"},
	{"chat, left after its usage", "", events(`{"choices": [{"finish_reason": "stop"}]}`, `{"choices": [], "usage": {"total_tokens": 21}}`), "21, final"},
	{"a running total", "", events(`{"usage": {"total_tokens": 5}}`, `{"usage": {"total_tokens": 6}}`, `{"usage": null}`), "6 and 1"},
	{"a running total that is repeated", "", events(`{"usage": {"total_tokens": 6}}`, `{"choices": [{"finish_reason": "stop"}], "usage": {"total_tokens": 6}}`), "6, final"},
	{"a second choice that goes on", "", events(`{"choices": [{"finish_reason": "stop"}], "usage": {"total_tokens": 6}}`, `{"choices": [{"index": 1}]}`), "6 and 1"},
	{"no tokens for the prompt", "", `{"usage": {"prompt_tokens": 0, "completion_tokens": 5, "total_tokens": 5}}`, "5, no prompt"},
	{"embeddings", "", `{"data": [{"embedding": [0.1, -2e-3]}], "usage": {"prompt_tokens": 8, "total_tokens": 8}}`, "8"},
	{"Groq, streamed", "", events(`{}`, `{"choices": [{"finish_reason": "stop"}], "x_groq": {"usage": {"total_tokens": 31}}}`), "31, final"},
	{"responses", "", `{"usage": {"input_tokens": 36, "input_tokens_details": {"cached_tokens": 9}, "output_tokens": 87, "total_tokens": 123}}`, "123"},
	{"responses, streamed", "", "event: response.created\n" + events(`{"response": {"usage": null}}`) + "event: response.completed\n" +
		events(`{"type": "response.completed", "response": {"output": ["`+long+`"], "usage": {"input_tokens": 37, "output_tokens": 11, "total_tokens": 48}}}`), "48, final"},
	{"Anthropic", "", `{"usage": {"input_tokens": 10, "cache_creation_input_tokens": 200, "cache_read_input_tokens": 3000, "output_tokens": 5}}`, "3215"},
	{"Anthropic, with compaction", "", `{"usage": {"input_tokens": 200, "output_tokens": 10, "iterations": [{"input_tokens": 50000, "output_tokens": 100}, {"input_tokens": 200, "output_tokens": 10}]}}`, "50310"},
	{"Anthropic, streamed", "", events(`{"message": {"usage": {"input_tokens": 25, "cache_read_input_tokens": 100, "output_tokens": 1}}}`,
		`{"delta": {"text": "hi"}}`, `{"usage": {"input_tokens": null, "output_tokens": 15}}`, `{"type": "ping"}`, `{"type": "message_stop"}`), "140, final"},
	{"a filler", "", events(`{"message": {"usage": {"input_tokens": 4000}}}`, `{"delta": {"stop_reason": "end_turn"}, "usage": {"input_tokens": 0, "output_tokens": 5}}`), "4005, final"},
	{"an error in a stream", "", events(`{"message": {"usage": {"input_tokens": 20}}}`, `{}`, `{}`, `{"type": "error"}`), "20 and 3"},
	{"usage only before the output", "", events(`{"message": {"usage": {"input_tokens": 20}}}`, `{}`, `{}`, `{"type": "message_stop"}`), "20 and 2"},
	{"Gemini", "", `{"usageMetadata": {"promptTokenCount": 4, "thoughtsTokenCount": 30, "totalTokenCount": 40}}`, "40"},
	{"Gemini, as a list", "", "[{\"usageMetadata\": {\"totalTokenCount\": 4}}\n,\r\n{\"usageMetadata\": {\"totalTokenCount\": 40}}\n]", "40"},
	{"Gemini, streamed", "", strings.ReplaceAll(events(`{"usageMetadata": {"totalTokenCount": 4}}`, `{"candidates": [{"finishReason": "STOP"}], "usageMetadata": {"totalTokenCount": 40}}`), "\n", "\r\n"), "40, final"},
	{"Gemini's embeddings", "", `{"embedding": {"values": [1]}, "usageMetadata": {"promptTokenCount": 6}}`, "6"},
	{"Gemini's interactions", "", events(`{}`, `{"event_type": "interaction.complete", "interaction": {"usage": {"total_tokens": 44}}}`), "44, final"},
	{"Vertex AI's embeddings", "", `{"predictions": [{"embeddings": {"statistics": {"token_count": 3}}}, {"embeddings": {"statistics": {"token_count": 4}}}]}`, "7"},
	{"Bedrock", "", `{"usage": {"inputTokens": 2, "cacheReadInputTokens": 50, "outputTokens": 3, "totalTokens": 55}}`, "55"},
	{"Cohere", "", `{"usage": {"billed_units": {"input_tokens": 5, "output_tokens": 6}, "tokens": {"input_tokens": 500}}}`, "11"},
	{"Cohere's embeddings", "", `{"meta": {"billed_units": {"input_tokens": 5}}}`, "5"},
	{"Cohere, streamed", "", events(`{}`, `{"type": "message-end", "delta": {"usage": {"billed_units": {"input_tokens": 5, "output_tokens": 6}}}}`), "11, final"},
	{"Ollama", "", `{"message": {"content": "a"}, "done": false}` + "\n" + `{"done": true, "prompt_eval_count": 11, "prompt_eval_cached_count": 8, "eval_count": 18}` + "\n", "29, final"},
	{"llama-server", "", events(`{}`, `{"choices": [{"finish_reason": "length"}], "timings": {"cache_n": 7, "prompt_n": 2, "predicted_n": 16}}`, "[DONE]"), "25, final"},
	{"llama-server's own route", "", `{"stop": true, "tokens_evaluated": 9, "tokens_predicted": 16, "timings": {"prompt_n": 2, "predicted_n": 16}}`, "25, final"},

	{"usage in the text", "", events(`{"choices": [{"delta": {"content": "\"usage\": {\"total_tokens\": 1}\n\ndata: {\"eval_count\": 1}", "usage": {"total_tokens": 1}}}]}`), "none and 1, no prompt"},
	{"a name with an escape", "", events(`{"usage": {"total_tok\u0065ns": 7}}`), "7"},
	{"zeros", "", events(`{}`, `{"usage": {"total_tokens": 0}}`, "[DONE]"), "none and 2, no prompt"},
	{"a loosely written stream", "", "\ufeff\n: ping\n\nid: 1\ndata:{\"usage\":\n: ping\ndata: {\"total_tokens\": 7}}\n\n\n\ndata: words\n\ndata: {", "7 and 2"},
	{"a malformed event", "", events(`{"a": NaN}`, `{"usage": {"total_tokens": 7}}`), "7"},
	{"a stream that goes on", "", events(`{"usage": {"total_tokens": 7}}`, "[DONE]", "{}"), "7 and 1"},
	{"space to keep the connection", "", strings.Repeat("\n  ", 30_000) + `{"usage": {"total_tokens": 7}}`, "7"},
	{"a reply that is cut short", "", `{"usage": {"total_tokens": 7}, "data": ["`, "7"},
	{"no JSON", "", "ID3\x00\xff" + long, "none, no prompt"},
	{"nothing", "", "", "none, no prompt"},

	{"a reply that llm knows", "llm credits", `{"credits": 3, "usage": {"total_tokens": 7}}`, "7"},
	{"and one that it does not", "credits LLM", `{"credits": 3}`, "3"},
	{"a sum of last values", "cost.cpu cost.io rows", events(`{"cost": {"cpu": 9, "io": "20"}}`, `{"cost": {"cpu": 1.2}, "rows": 3e2}`, "[DONE]"), "322, final"},
	{"free", "credits", `{"credits": 0}`, "0 and 1"},
	{"no numbers", "a b c", `{"a": -5, "b": "NaN", "c": {"c": 1}}`, "none and 1"},
	{"too much", "a b", `{"a": 1e300, "b": 99999999999999999999}`, "2000000000000 and 1"},
}

func measure(t testing.TB, fields string, parts ...[]byte) string {
	f, err := ParseFields(strings.Fields(cmp.Or(fields, "llm")))
	if err != nil {
		t.Fatal(err)
	}
	m := f.NewMeter()
	for _, part := range parts {
		m.Write(part)
	}
	found := m.Close()
	only := func(holds bool, text ...any) string { return map[bool]string{true: fmt.Sprint(text...)}[holds] }
	return cmp.Or(only(found.Reported, found.Usage), "none") + only(found.Uncovered > 0, " and ", found.Uncovered) + only(found.Final, ", final") + only(found.LacksPrompt, ", no prompt")
}

func TestRepliesReadTheSameHoweverTheyAreSplit(t *testing.T) {
	for _, c := range replies {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			body := []byte(c.body)
			splits := [][][]byte{{body}, slices.Collect(slices.Chunk(body, 1))}
			for i := range min(len(body), 500) {
				splits = append(splits, [][]byte{body[:len(body)-i], nil, body[len(body)-i:]})
			}
			for _, parts := range splits {
				if got := measure(t, c.fields, parts...); got != c.want {
					t.Fatalf("in %d writes: got %s; want %s", len(parts), got, c.want)
				}
			}
		})
	}
}

// FuzzMeter splits its input at every byte, and holds what is JSON to the standard library's reading.
func FuzzMeter(f *testing.F) {
	for _, c := range replies {
		if len(c.body) < 1000 {
			f.Add([]byte(c.body), uint16(0))
		}
	}
	f.Add([]byte(`{"credits": 12.5e1, "a": "b"}`), uint16(bufferBytes-15))
	f.Fuzz(func(t *testing.T, body []byte, padding uint16) {
		body = bytes.Replace(body, []byte(" "), bytes.Repeat([]byte(" "), 1+int(padding)%(2*bufferBytes)), 1)
		for _, fields := range []string{"llm", "credits"} {
			if whole, split := measure(t, fields, body), measure(t, fields, slices.Collect(slices.Chunk(body, 1))...); whole != split {
				t.Fatalf("whole it gives %s, and split %s", whole, split)
			}
		}
		var decoded map[string]any
		if json.Unmarshal(body, &decoded) != nil {
			return
		}
		if credits, ok := decoded["credits"].(float64); ok && credits >= 0 && credits < 1e12 {
			want := fmt.Sprint(int64(math.Ceil(credits)), " and 1")
			asEvent := events(strings.NewReplacer("\n", "\ndata:", "\r", " ").Replace(string(body)))
			if plain, streamed := measure(t, "credits", body), measure(t, "credits", []byte(asEvent)); plain != want || streamed != want {
				t.Fatalf("got %s, and as an event %s; want %s", plain, streamed, want)
			}
		}
	})
}

func TestAReplyOfAnySizeTakesLittleMemory(t *testing.T) {
	const usage = `"usage": {"total_tokens": 7}}`
	for name, c := range map[string]struct{ head, repeated, tail, want string }{
		"one long text":  {`{"text": "`, "a", `", ` + usage, "7"},
		"many numbers":   {`{"data": [`, `{"a":1},`, "1], " + usage, "7"},
		"one long event": {`data: {"text": "`, "a", `", ` + usage, "7"},
		"one long name":  {`{"`, "a", `": 1, ` + usage, "none and 1, no prompt"},
		"no line's end":  {"", "a", "", "none, no prompt"},
	} {
		parts := slices.Repeat([][]byte{bytes.Repeat([]byte(c.repeated), 1<<15/len(c.repeated))}, 256)
		parts = slices.Concat([][]byte{[]byte(c.head)}, parts, [][]byte{[]byte(c.tail)})
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		got := measure(t, "", parts...)
		runtime.ReadMemStats(&after)
		if allocated := after.TotalAlloc - before.TotalAlloc; got != c.want || allocated > 1<<20 {
			t.Errorf("%s: got %s with %d bytes", name, got, allocated)
		}
	}
}
