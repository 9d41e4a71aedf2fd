package testserver

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"

	"github.com/jackc/pgx/v5"
)

// Postgres is a running PostgreSQL server, from the directory of the initdb
// that POSTGRES_INITDB names if it is set.
type Postgres struct {
	*Process
	Port    int
	Address string
	URL     string
	data    string
}

// PostgresURL returns the URL of the test database at address, as role.
func PostgresURL(role, address string) string {
	return "postgres://" + role + "@" + address + "/postgres?sslmode=disable"
}

// StartPostgres starts a server that trusts every local role. Any flags go to it.
func StartPostgres(t T, flags ...string) *Postgres {
	t.Helper()
	initdb, err := filepath.EvalSymlinks(Program(t, "POSTGRES_INITDB", "/usr/lib/postgresql/*/bin/initdb", "initdb"))
	if err != nil {
		t.Fatal(err)
	}
	dir, command := unprivileged(t)
	data := filepath.Join(dir, "data")
	unpack := command("tar", "-xf", "-")
	unpack.Stdin = bytes.NewReader(emptyCluster(t, initdb))
	mustRun(t, unpack)

	p := &Postgres{Port: Port(t), data: data}
	p.Address = Address(p.Port)
	p.URL = PostgresURL("postgres", p.Address)
	p.Process = Run(t, func() *exec.Cmd {
		// Without fsync, commits survive a crash of the server, though not of the machine.
		args := []string{"-D", data, "-h", "127.0.0.1", "-p", strconv.Itoa(p.Port), "-k", "", "-c", "fsync=off", "-c", "dynamic_shared_memory_type=mmap"}
		return command(filepath.Join(filepath.Dir(initdb), "postgres"), append(args, flags...)...)
	}, func() error {
		_, err := query(p.URL, "SELECT 1")
		return err
	})
	t.Cleanup(func() { p.Stop(syscall.SIGQUIT) }) // lets it free its shared memory
	return p
}

var cluster struct {
	sync.Mutex
	archive []byte
}

// emptyCluster returns a new data directory as a tar archive. It is made once,
// because initdb takes ten times as long as unpacking.
func emptyCluster(t T, initdb string) []byte {
	t.Helper()
	cluster.Lock()
	defer cluster.Unlock()
	if cluster.archive == nil {
		_, command := unprivileged(t)
		mustRun(t, command(initdb, "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"))
		cluster.archive = mustRun(t, command("tar", "-cf", "-", "data"))
	}
	return cluster.archive
}

func mustRun(t T, cmd *exec.Cmd) []byte {
	t.Helper()
	var complaints bytes.Buffer
	cmd.Stderr = &complaints
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, &complaints)
	}
	return output
}

// BecomeStandby restarts the server as a read-only standby with no primary.
func (p *Postgres) BecomeStandby() {
	p.t.Helper()
	p.Stop(syscall.SIGINT)
	if err := os.WriteFile(filepath.Join(p.data, "standby.signal"), nil, 0o644); err != nil {
		p.t.Fatal(err)
	}
	p.Start()
}

// Query runs SQL that must succeed, and returns the first value that it gives.
func (p *Postgres) Query(sql string) string {
	p.t.Helper()
	value, err := query(p.URL, sql)
	if err != nil {
		p.t.Fatalf("%s: %v", sql, err)
	}
	return value
}

// Await waits until a query gives want.
func (p *Postgres) Await(want, sql string) {
	p.t.Helper()
	Eventually(p.t, want+" from "+sql, func() error {
		got, err := query(p.URL, sql)
		if err == nil && got != want {
			return fmt.Errorf("got %s", got)
		}
		return err
	})
}

func query(url, sql string) (string, error) {
	ctx := context.Background()
	conn, err := pgx.Connect(ctx, url)
	if err != nil {
		return "", err
	}
	defer func() { _ = conn.Close(ctx) }()
	results, err := conn.PgConn().Exec(ctx, sql).ReadAll()
	if err != nil || len(results[0].Rows) == 0 {
		return "", err
	}
	return string(results[0].Rows[0][0]), nil
}

// StartPgBouncer starts a pooler in transaction mode, and returns its address.
func StartPgBouncer(t T, server *Postgres) string {
	t.Helper()
	program := Program(t, "PGBOUNCER", "pgbouncer", "/usr/sbin/pgbouncer")
	dir, command := unprivileged(t)
	port, file := Port(t), filepath.Join(dir, "pgbouncer.ini")
	config := fmt.Sprintf(`[databases]
postgres = host=127.0.0.1 port=%d user=postgres
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %d
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 3
`, server.Port, port)
	if err := os.WriteFile(file, []byte(config), 0o644); err != nil {
		t.Fatal(err)
	}
	Run(t, func() *exec.Cmd { return command(program, file) }, Listening(Address(port)))
	return Address(port)
}

// unprivileged returns a directory, and a way to run programs that may write
// to it, as nobody if the tests run as root: these servers refuse root.
func unprivileged(t T) (dir string, command func(program string, args ...string) *exec.Cmd) {
	t.Helper()
	dir = Dir(t)
	var credential *syscall.Credential
	if os.Geteuid() == 0 {
		nobody, err := user.Lookup("nobody")
		if err != nil {
			t.Fatal(err)
		}
		uid, _ := strconv.Atoi(nobody.Uid)
		gid, _ := strconv.Atoi(nobody.Gid)
		if err := os.Chown(dir, uid, gid); err != nil {
			t.Fatal(err)
		}
		credential = &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}
	}
	return dir, func(program string, args ...string) *exec.Cmd {
		cmd := exec.Command(program, args...)
		cmd.Dir, cmd.SysProcAttr = dir, &syscall.SysProcAttr{Credential: credential}
		return cmd
	}
}
