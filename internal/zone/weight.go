package zone

import (
	"strconv"
	"strings"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
)

// MaxWeight bounds a flow's weight.
const MaxWeight = 1000

// WeightOf returns the weight of a request's flow. A value that is missing or no whole number is 1.
func (z *Zone) WeightOf(from key.Values) int {
	if z.weightOf == nil {
		return z.Weight
	}
	weight, _ := strconv.Atoi(strings.TrimSpace(z.weightOf.Value(from)))
	return min(max(weight, 1), MaxWeight)
}
