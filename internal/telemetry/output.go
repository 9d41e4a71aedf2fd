package telemetry

import (
	"sync"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"golang.org/x/time/rate"
)

// Output is where one config's logs and events go.
type Output struct {
	Logger *zap.Logger
	Emit   func(event string, data map[string]any)
}

// announce logs a change of state and emits it, with the same fields.
func (o Output) announce(level zapcore.Level, message, event string, fields ...zap.Field) {
	o.Logger.Log(level, message, fields...)
	data := zapcore.NewMapObjectEncoder()
	for _, field := range fields {
		field.AddTo(data)
	}
	o.Emit("sliding_ratelimit_"+event, data.Fields)
}

// lineRate is how many lines a throttle lets through at once, and how many a second after that.
type lineRate struct {
	burst     int
	perSecond rate.Limit
}

var (
	usualLineRate = lineRate{10, 1}

	// A ban has one line, and a firewall that misses it never hears of the address.
	banLineRate = lineRate{1000, 20}
)

const totalsEvery = 10 * time.Second

// throttle bounds a kind of log line, and logs totals of those it leaves out.
type throttle struct {
	logger  *zap.Logger
	clock   func() int64
	message string
	subject zap.Field
	lines   *rate.Limiter

	mu      sync.Mutex
	skipped int64
	totals  *time.Timer
}

func newThrottle(logger *zap.Logger, clock func() int64, limit lineRate, message string, subject zap.Field) *throttle {
	return &throttle{logger: logger, clock: clock, message: message, subject: subject, lines: rate.NewLimiter(limit.perSecond, limit.burst)}
}

func (t *throttle) allow() bool {
	// The clock is read under the lock, since the limiter gives credit twice when time runs back.
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.lines.AllowN(time.UnixMilli(t.clock()), 1) {
		return true
	}
	t.skipped++
	if t.skipped == 1 {
		t.totals = time.AfterFunc(totalsEvery, t.flush)
	}
	return false
}

func (t *throttle) flush() {
	t.mu.Lock()
	skipped := t.skipped
	t.skipped = 0
	if skipped > 0 {
		t.totals.Stop()
	}
	t.mu.Unlock()
	if skipped > 0 {
		t.logger.Info(t.message, t.subject, zap.Int64("count", skipped))
	}
}

// StoreWatcher reports on a shared store. It implements shared.Watcher.
type StoreWatcher struct {
	out      Output
	store    zap.Field
	failures *throttle
	backlogs *throttle
}

// NewStoreWatcher returns a watcher of the store with the given description.
// Close it when the config is unloaded.
func NewStoreWatcher(out Output, store string, clock func() int64) *StoreWatcher {
	field := zap.String("store", store)
	return &StoreWatcher{
		out: out, store: field,
		failures: newThrottle(out.Logger, clock, usualLineRate, "failed store calls not logged", field),
		backlogs: newThrottle(out.Logger, clock, usualLineRate, "store backlogs not logged", field),
	}
}

// Close logs the totals of what was left out.
func (w *StoreWatcher) Close() {
	w.failures.flush()
	w.backlogs.flush()
}

func shardField(shard string) zap.Field {
	if shard == "" {
		return zap.Skip()
	}
	return zap.String("shard", shard)
}

// Down implements shared.Watcher.
func (w *StoreWatcher) Down(shard string, zones []string, cause error) {
	fields := []zap.Field{w.store, shardField(shard), zap.String("error", cause.Error())}
	if len(zones) > 0 {
		fields = append(fields, zap.Strings("zones", zones))
	}
	w.out.announce(zap.ErrorLevel, "store down", "store_down", fields...)
}

// Up implements shared.Watcher.
func (w *StoreWatcher) Up(shard string, after time.Duration) {
	w.out.announce(zap.InfoLevel, "store up", "store_up", w.store, shardField(shard), zap.Float64("downtime", after.Round(time.Millisecond).Seconds()))
}

// LostData implements shared.Watcher.
func (w *StoreWatcher) LostData() {
	w.out.announce(zap.ErrorLevel, "store lost its data", "store_lost_data", w.store)
}

// CallFailed implements shared.Watcher.
func (w *StoreWatcher) CallFailed(cause error) {
	if w.failures.allow() {
		w.out.Logger.Warn("store call failed", w.store, zap.String("error", cause.Error()))
	}
}

// Overloaded implements shared.Watcher.
func (w *StoreWatcher) Overloaded(zone string) {
	if w.backlogs.allow() {
		w.out.Logger.Warn("store cannot keep up", w.store, zap.String("zone", zone))
	}
}

// Advice implements shared.Watcher.
func (w *StoreWatcher) Advice(message string) { w.out.Logger.Warn(message, w.store) }
