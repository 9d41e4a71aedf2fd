package testserver

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"
)

// StartShardingProxy spreads keys over real servers as Envoy's Redis proxy does.
// It sends a script to the server of its first key, whatever the other keys are,
// and refuses a command that has no key. It returns its address.
func StartShardingProxy(t T, shards ...*Redis) string {
	t.Helper()
	return listen(t, func(client net.Conn) {
		defer func() { _ = client.Close() }()
		requests := bufio.NewReader(client)
		for {
			args, err := readCommand(requests)
			if err != nil {
				return
			}
			reply := any(fmt.Errorf("ERR unknown command '%s'", args[0]))
			if key := firstKey(args); key != "" {
				shard := shards[crc32.ChecksumIEEE([]byte(key))%uint32(len(shards))]
				if reply, err = shard.Client.Do(context.Background(), args...).Result(); err != nil && !errors.Is(err, redis.Nil) {
					reply = err
				}
			}
			if _, err := client.Write(appendReply(nil, reply)); err != nil {
				return
			}
		}
	})
}

func firstKey(args []any) string {
	switch name := strings.ToLower(args[0].(string)); {
	case name == "del" || name == "get":
		return args[1].(string)
	case strings.HasPrefix(name, "eval") && args[2] != "0":
		return args[3].(string)
	}
	return ""
}

func readCommand(r *bufio.Reader) ([]any, error) {
	count, err := readLength(r)
	if err != nil {
		return nil, err
	}
	args := make([]any, count)
	for i := range args {
		length, err := readLength(r)
		if err != nil {
			return nil, err
		}
		arg := make([]byte, length+len("\r\n"))
		if _, err := io.ReadFull(r, arg); err != nil {
			return nil, err
		}
		args[i] = string(arg[:length])
	}
	return args, nil
}

// readLength reads the line that starts an array or a string.
func readLength(r *bufio.Reader) (int, error) {
	line, err := r.ReadString('\n')
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(strings.TrimSpace(line[1:]))
}

func appendReply(buf []byte, reply any) []byte {
	switch reply := reply.(type) {
	case nil:
		return append(buf, "$-1\r\n"...)
	case error:
		return fmt.Appendf(buf, "-%s\r\n", reply)
	case string:
		return fmt.Appendf(buf, "$%d\r\n%s\r\n", len(reply), reply)
	case []any:
		buf = fmt.Appendf(buf, "*%d\r\n", len(reply))
		for _, element := range reply {
			buf = appendReply(buf, element)
		}
		return buf
	}
	return fmt.Appendf(buf, ":%d\r\n", reply)
}
