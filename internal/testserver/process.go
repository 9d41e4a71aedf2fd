// Package testserver starts real servers for tests, on free loopback ports,
// and stops them when the test ends.
package testserver

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"time"
)

// T is the part of testing.TB that servers need, so that the benchmark can start them too.
type T interface {
	Helper()
	Cleanup(func())
	Failed() bool
	Logf(format string, args ...any)
	Fatal(args ...any)
	Fatalf(format string, args ...any)
	Skip(args ...any)
}

// Program returns the path of a program: the one in the environment variable,
// or else the first that a candidate (a name on PATH or a glob) finds.
//
// A missing program skips the test, or fails it if SRL_REQUIRE_SERVERS is set.
func Program(t T, variable string, candidates ...string) string {
	t.Helper()
	if path := os.Getenv(variable); path != "" {
		return path
	}
	for _, candidate := range candidates {
		if matches, _ := filepath.Glob(candidate); filepath.IsAbs(candidate) && len(matches) > 0 {
			return matches[len(matches)-1]
		}
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	message := fmt.Sprintf("%s is not installed; run scripts/test, or set %s", filepath.Base(candidates[0]), variable)
	if os.Getenv("SRL_REQUIRE_SERVERS") != "" {
		t.Fatal(message)
	}
	t.Skip(message)
	return ""
}

// Port returns a free loopback port and keeps it from other tests, in this
// process or another, until the test ends. The port 10,000 above is also free,
// for a Cluster bus.
//
// Ports come from below the ephemeral range, so that no outgoing connection
// takes one while its server is being restarted.
func Port(t T) int {
	t.Helper()
	for range 1000 {
		port := 12000 + rand.IntN(10000)
		// The UDP port of the same number is the reservation.
		reservation, err := net.ListenPacket("udp", Address(port))
		if err != nil {
			continue
		}
		t.Cleanup(func() { _ = reservation.Close() })
		if free(port) && free(port+10000) {
			return port
		}
	}
	t.Fatal("no free port")
	return 0
}

// free binds the port but does not listen on it. A process that another test is
// starting could inherit the listener for a moment, and pass for the server.
func free(port int) bool {
	socket, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
	if err != nil {
		return false
	}
	syscall.CloseOnExec(socket)
	defer func() { _ = syscall.Close(socket) }()
	return syscall.SetsockoptInt(socket, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1) == nil &&
		syscall.Bind(socket, &syscall.SockaddrInet4{Port: port, Addr: [4]byte{127, 0, 0, 1}}) == nil
}

// Address returns the loopback address with the given port.
func Address(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }

// Dir returns a temporary directory whose path is short enough for a socket.
func Dir(t T) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "srl")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// Eventually waits until check returns nil, and fails the test after 30 s.
func Eventually(t T, what string, check func() error) {
	t.Helper()
	deadline := time.Now().Add(30 * time.Second)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			t.Fatalf("waiting for %s: %v", what, err)
		}
		time.Sleep(20 * time.Millisecond)
	}
}

// Process is a program that a test runs.
type Process struct {
	t       T
	command func() *exec.Cmd
	ready   func() error
	log     string
	running *exec.Cmd
	lent    bool // other tests use it too

	afterStart, afterStop []func()
}

// Run starts the command and waits until it is ready.
func Run(t T, command func() *exec.Cmd, ready func() error) *Process {
	t.Helper()
	p := &Process{t: t, command: command, ready: ready, log: filepath.Join(Dir(t), "log")}
	t.Cleanup(func() {
		p.Kill()
		p.logIfFailed()
	})
	p.Start()
	return p
}

func (p *Process) logIfFailed() {
	if p.t.Failed() {
		log := p.Log()
		p.t.Logf("the output of %s ends:\n%s", p.command().Path, log[max(0, len(log)-3000):])
	}
}

// Start starts the process again after Kill.
func (p *Process) Start() {
	p.t.Helper()
	log, err := os.OpenFile(p.log, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		p.t.Fatal(err)
	}
	defer func() { _ = log.Close() }()
	cmd := p.command()
	cmd.Stdout, cmd.Stderr = log, log
	if err := cmd.Start(); err != nil {
		p.t.Fatal(err)
	}
	p.running = cmd
	Eventually(p.t, cmd.Path+" to start", p.ready)
	for _, hook := range p.afterStart {
		hook()
	}
}

// Kill ends the process at once, as a crash would.
func (p *Process) Kill() { p.Stop(syscall.SIGKILL) }

// Stop ends the process with a signal, and waits for that.
func (p *Process) Stop(signal syscall.Signal) {
	if p.running != nil {
		p.signal(signal)
		p.Thaw()
		_ = p.wait() // reports only the signal
	}
}

// Terminate asks the process to stop, as a service manager would, and kills it after
// 30 s. It returns an error unless the process exits with status 0, or had been stopped.
func (p *Process) Terminate() error {
	if p.running == nil {
		return nil
	}
	p.mustOwn()
	process := p.running.Process
	_, _ = process.Signal(syscall.SIGTERM), process.Signal(syscall.SIGCONT) // wait tells if it had ended
	defer time.AfterFunc(30*time.Second, func() { _ = process.Kill() }).Stop()
	return p.wait()
}

func (p *Process) wait() error {
	err := p.running.Wait()
	p.running = nil
	for _, hook := range p.afterStop {
		hook()
	}
	return err
}

func (p *Process) mustOwn() {
	if p.lent {
		p.t.Fatal("other tests use this server; start one for this test")
	}
}

// Freeze suspends the process. Its sockets still accept, but nothing answers.
func (p *Process) Freeze() { p.signal(syscall.SIGSTOP) }

// Thaw undoes Freeze.
func (p *Process) Thaw() { p.signal(syscall.SIGCONT) }

// PID returns the running process's ID.
func (p *Process) PID() int { return p.running.Process.Pid }

// signal reaches the children too, which PostgreSQL keeps out of its process
// group. The parent is stopped meanwhile, so that it starts no more.
func (p *Process) signal(signal syscall.Signal) {
	p.mustOwn()
	_ = p.running.Process.Signal(syscall.SIGSTOP)
	children, _ := exec.Command("pgrep", "-P", strconv.Itoa(p.PID())).Output()
	for field := range bytes.FieldsSeq(children) {
		if pid, err := strconv.Atoi(string(field)); err == nil {
			_ = syscall.Kill(pid, signal)
		}
	}
	_ = p.running.Process.Signal(signal)
}

// Log returns all that the process has printed.
func (p *Process) Log() string {
	log, err := os.ReadFile(p.log)
	if err != nil {
		p.t.Fatal(err)
	}
	return string(log)
}

// Listening returns a check that something accepts connections at address.
func Listening(address string) func() error {
	return func() error {
		conn, err := net.DialTimeout("tcp", address, time.Second)
		if err != nil {
			return err
		}
		return conn.Close()
	}
}
