package zone

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"

	"go.uber.org/zap"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
)

// ReadCost returns fallback for a value that is missing, or with a warning for one that cannot be read.
func (z *Zone) ReadCost(option, text string, fallback int64) int64 {
	text = strings.TrimSpace(text)
	if text == "" {
		return fallback
	}
	cost, ok := parseCost(text)
	if ok {
		return cost
	}
	if z.badCosts.isDue(z.clock()) {
		z.Logger.Warn("a value of "+option+" is not a whole number, so it is ignored", zap.String("value", fmt.Sprintf("%.32q", text)), zap.Int64("charged", fallback))
	}
	return fallback
}

var decimal = regexp.MustCompile(`^\d+(\.\d*)?([eE][+-]?\d+)?$`)

// parseCost takes 40.0 and 4e1 too, as many languages print a number. It saturates, so
// that a huge number is a huge cost and not a garbled one.
func parseCost(text string) (cost int64, ok bool) {
	if whole, err := strconv.ParseUint(text, 10, 64); err == nil {
		return int64(min(whole, algorithms.MaxUsage)), true
	}
	if !decimal.MatchString(text) {
		return 0, false
	}
	number, _ := strconv.ParseFloat(text, 64) // past its range, it is infinite
	return int64(min(number, algorithms.MaxUsage)), number == math.Trunc(number)
}
