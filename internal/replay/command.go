// Package replay runs access logs through a zone's keys and algorithms, on the
// logs' own clock, and reports what a limit would have done.
package replay

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/replay/accesslog"
)

// Command returns the replay subcommand.
func Command() *cobra.Command {
	var f flags
	cmd := &cobra.Command{
		Use:          "replay [flags] [<log>...]",
		Short:        "Shows what limits would have done to the traffic in access logs",
		Long:         help,
		Example:      examples,
		Args:         cobra.ArbitraryArgs,
		SilenceUsage: true,
		RunE:         func(cmd *cobra.Command, names []string) error { return execute(cmd, &f, names) },
	}
	f.register(cmd.Flags())
	return cmd
}

func execute(cmd *cobra.Command, f *flags, names []string) error {
	r, err := f.newReplay()
	if err != nil {
		return err
	}
	if len(names) == 0 {
		if stdin, _ := cmd.InOrStdin().(*os.File); isTerminal(stdin) {
			return errors.New("name an access log, or pipe one in, as in: caddy sliding-ratelimit replay access*")
		}
		names = []string{accesslog.Stdin}
	}
	sources, err := accesslog.Find(names, cmd.InOrStdin())
	if err != nil {
		return err
	}

	progress, erase := progressBar(cmd.ErrOrStderr(), accesslog.TotalSize(sources))
	result, err := r.run(sources, progress)
	erase()
	if err != nil {
		return err
	}

	if f.json {
		encoder := json.NewEncoder(cmd.OutOrStdout())
		encoder.SetIndent("", "  ")
		return encoder.Encode(result)
	}
	_, err = io.WriteString(cmd.OutOrStdout(), result.text())
	return err
}

// progressBar shows how many bytes were written to it, if out is a terminal.
func progressBar(out io.Writer, total int64) (progress io.Writer, erase func()) {
	if file, _ := out.(*os.File); !isTerminal(file) {
		return io.Discard, func() {}
	}
	bar := progressbar.NewOptions64(total,
		progressbar.OptionSetWriter(out),
		progressbar.OptionSetDescription("Replaying"),
		progressbar.OptionSetWidth(20),
		progressbar.OptionShowBytes(true),
		progressbar.OptionThrottle(100*time.Millisecond),
		progressbar.OptionSetSpinnerChangeInterval(0),
		progressbar.OptionClearOnFinish(),
	)
	return forgiving{bar}, func() { _ = bar.Finish() }
}

// forgiving hides the bar's errors, such as that a live log outgrew its total.
type forgiving struct{ bar *progressbar.ProgressBar }

func (f forgiving) Write(p []byte) (int, error) {
	_ = f.bar.Add(len(p))
	return len(p), nil
}

func isTerminal(file *os.File) bool {
	return file != nil && term.IsTerminal(int(file.Fd()))
}
