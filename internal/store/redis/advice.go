package redis

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"

	goredis "github.com/redis/go-redis/v9"
)

// adviseOn warns of the settings in a reply to INFO that endanger the counts.
func (b *backend) adviseOn(info string) {
	for line := range strings.Lines(info) {
		switch name, value, _ := strings.Cut(strings.TrimSpace(line), ":"); {
		case name == "maxmemory_policy" && value != "noeviction":
			b.advise(fmt.Sprintf("the server's eviction policy %s can drop counts silently when memory is short; set maxmemory-policy noeviction", value))
		case name == "cluster_enabled" && value == "1" && !b.Cluster:
			b.advise("the server is a Cluster node but the config does not say so; add cluster to the redis block")
		}
	}
}

// DiskAdvice implements shared.Volatile. Hosted servers mostly refuse CONFIG, and so does a user with the least rights.
func (c *conn) DiskAdvice(ctx context.Context) string {
	for name, off := range map[string]string{"save": "", "appendonly": "no"} {
		if value, told := c.client.ConfigGet(ctx, name).Val()[name]; !told || value != off {
			return ""
		}
	}
	return "the server saves nothing to disk, so its restart would empty the windows of an hour or more; set appendonly yes"
}

// deniedInScript finds the command that the ACL denied, in each server's wording.
var deniedInScript = regexp.MustCompile(`^([A-Z]+) in a script: .*(?:can't run this command|no permissions to run)`)

var deniedAlone = regexp.MustCompile(`^NOPERM .*no permissions to run the '([a-z]+)' command`)

// anyDenial matches the ACL's refusal of a command or a key, in a script or not.
var anyDenial = regexp.MustCompile(`NOPERM|no permissions|can't run this command|can't access`)

// explain adds any known remedy to an error, and takes out any password.
func explain(err error) error {
	// A server that rejects AUTH as unknown quotes the arguments back.
	text, _, quotes := strings.Cut(err.Error(), ", with args beginning with")
	if quotes {
		err = errors.New(text)
	}
	if strings.Contains(text, "TIME in a script") {
		return fmt.Errorf("%w; give the user +time, or put clock local in the redis block", err)
	}
	for _, pattern := range []*regexp.Regexp{deniedInScript, deniedAlone} {
		if denied := pattern.FindStringSubmatch(text); denied != nil {
			return fmt.Errorf("%w; give the user +%s", err, strings.ToLower(denied[1]))
		}
	}
	return err
}

// LogTo sends go-redis's own messages to log instead of standard error. It
// affects every user of go-redis in the process.
func LogTo(log func(message string)) { goredis.SetLogger(logger(log)) }

type logger func(message string)

func (log logger) Printf(_ context.Context, format string, args ...any) {
	log(fmt.Sprintf(format, args...))
}
