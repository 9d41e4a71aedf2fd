package meter

import (
	"net/http"
	"slices"
	"strings"
)

// api is what is known of one LLM API. Paths have dots between names, and [] for each item of
// a list, over which the numbers add up. Where a column has several, spaces separate them.
type api struct {
	// usageAt are the paths of the objects that hold the usage, with "." for the outermost. total, prompt
	// and output are fields of those objects.
	usageAt string

	// The cost is the total if there is one, and otherwise the sum of the rest.
	total, prompt, output string

	// finish has a value once a choice is complete. closing is a path and its value, in a stream's last event.
	finish, closing string

	// free are the endings of the paths whose calls generate nothing.
	free string
}

// apis are tried in order: the first API whose fields show any usage gives the reply's cost.
var apis = []api{
	{ // Anthropic with compaction or an advisor, whose other fields leave those steps out
		usageAt: "usage.iterations[]", prompt: "input_tokens cache_creation_input_tokens cache_read_input_tokens", output: "output_tokens",
	},
	{ // OpenAI's chat and embeddings, and the servers like them. Groq streams its usage apart.
		usageAt: "usage x_groq.usage", total: "total_tokens", prompt: "prompt_tokens", output: "completion_tokens",
		finish: "choices[].finish_reason", free: "/tokenize /detokenize /cancel",
	},
	{ // OpenAI's responses
		usageAt: "response.usage", total: "total_tokens", prompt: "input_tokens", output: "output_tokens",
		closing: "type=response.completed type=response.incomplete type=response.failed", free: "/input_tokens",
	},
	{ // Anthropic
		usageAt: "usage message.usage", prompt: "input_tokens cache_creation_input_tokens cache_read_input_tokens", output: "output_tokens",
		finish: "delta.stop_reason", closing: "type=message_stop", free: "/count_tokens /count-tokens:rawPredict",
	},
	{ // Gemini
		usageAt: "usageMetadata", total: "totalTokenCount", prompt: "promptTokenCount", output: "candidatesTokenCount thoughtsTokenCount",
		finish: "candidates[].finishReason", free: ":countTokens :computeTokens",
	},
	{ // Gemini's interactions
		usageAt: "interaction.usage", total: "total_tokens", prompt: "total_input_tokens", output: "total_output_tokens",
		closing: "event_type=interaction.complete event_type=interaction.completed",
	},
	{ // Vertex AI's embeddings
		usageAt: "predictions[].embeddings.statistics", prompt: "token_count",
	},
	{ // Bedrock's Converse
		usageAt: "usage", total: "totalTokens", prompt: "inputTokens", output: "outputTokens", free: "/count-tokens",
	},
	{ // Bedrock's Titan embeddings
		usageAt: ".", prompt: "inputTextTokenCount",
	},
	{ // Cohere
		usageAt: "usage.billed_units delta.usage.billed_units meta.billed_units response.meta.billed_units",
		prompt:  "input_tokens image_tokens", output: "output_tokens", closing: "type=message-end event_type=stream-end",
	},
	{ // Ollama
		usageAt: ".", prompt: "prompt_eval_count", output: "eval_count", closing: "done=true",
	},
	{ // llama-server's /completion
		usageAt: ".", prompt: "tokens_evaluated", output: "tokens_predicted", closing: "stop=true", free: "/apply-template",
	},
	{ // llama-server's chat, in a stream with no usage
		usageAt: "timings", prompt: "cache_n prompt_n", output: "predicted_n",
	},
}

// fileFields are those in which the APIs take an inline image or file.
var fileFields = []string{"url", "image_url", "image", "images", "data", "file_data", "bytes"}

// IsRead reports whether a request to an LLM only reads or deletes. A reply to that may repeat usage which has been charged.
func (f *Fields) IsRead(r *http.Request) bool {
	switch r.Method {
	case http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodDelete:
		return f.IsLLM() && r.Header["Sec-Websocket-Version"] == nil
	}
	return false
}

// IsFree reports whether a request to an LLM is expected to generate nothing.
func (f *Fields) IsFree(r *http.Request) bool {
	return f.IsRead(r) || f.IsLLM() && slices.ContainsFunc(f.free, func(ending string) bool { return strings.HasSuffix(r.URL.Path, ending) })
}
