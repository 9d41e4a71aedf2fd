package e2e

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"encoding/base64"
	"flag"
	"fmt"
	"maps"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

var withApplications = flag.Bool("applications", false, "run the recipes in front of real applications, as scripts/applications does")

const rightPassword = "the-right-one"

func TestRecipesWithRealApplications(t *testing.T) {
	if !*withApplications {
		t.Skip("scripts/applications runs this")
	}
	t.Run("WordPress", tryWordPress)
	t.Run("Gitea", tryGitea)
	t.Run("Django", tryDjango)
	t.Run("MCP", tryMCP)
}

// application is a real one, behind a recipe.
type application struct {
	*node
	t       *testing.T
	dir     string
	backend int // its port
}

// behindRecipe starts Caddy with a recipe, in which only addresses and the root are changed.
func behindRecipe(t *testing.T, page, title string) *application {
	a := &application{t: t, dir: testserver.Dir(t), backend: testserver.Port(t)}
	recipes, err := os.ReadFile("../docs/" + page + ".md")
	found := regexp.MustCompile("(?s)\n## " + title + "\n.*?```caddyfile\n(.*?)```").FindSubmatch(recipes)
	if found == nil {
		t.Fatal("there is no such recipe: ", err)
	}
	recipe := strings.NewReplacer("localhost:9000", testserver.Address(a.backend), "/var/www", a.dir).Replace(string(found[1]))
	a.node = startCaddyWith(t, func(n *node) string {
		snippets, site, whole := strings.Cut(recipe, "example.com {")
		if !whole {
			return n.caddyfile(recipe)
		}
		return strings.Replace(n.caddyfile(strings.TrimSuffix(site, "}\n")), "http://:", snippets+"http://:", 1)
	})
	return a
}

func (a *application) program(args ...string) *exec.Cmd {
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Dir, cmd.Env = a.dir, append(os.Environ(), "HOME="+a.dir, "GIT_TERMINAL_PROMPT=0", "PHP_FCGI_MAX_REQUESTS=0")
	return cmd
}

func (a *application) run(args ...string) string {
	a.t.Helper()
	output, err := a.program(args...).CombinedOutput()
	if err != nil {
		a.t.Fatalf("%v: %v\n%s", args, err, output)
	}
	return string(output)
}

func (a *application) start(port int, args ...string) {
	testserver.Run(a.t, func() *exec.Cmd { return a.program(args...) }, testserver.Listening(testserver.Address(port)))
}

func (a *application) create(name, content string) {
	path := filepath.Join(a.dir, name)
	_ = os.MkdirAll(filepath.Dir(path), 0o700) // the write tells
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		a.t.Fatal(err)
	}
}

// expectRun repeats a request until it gets each status so many times, and no others.
func (a *application) expectRun(what string, want map[int]int, request func() reply) {
	a.t.Helper()
	got := map[int]int{}
	for _, times := range want {
		for range times {
			got[request().status]++
		}
	}
	if a.t.Logf("%s: %v", what, got); !maps.Equal(got, want) {
		a.t.Errorf("want %v", want)
	}
}

// browser keeps cookies, and follows no redirect.
type browser struct {
	site, address string
	client        *http.Client
}

func (a *application) browserAt(address string) browser {
	jar, _ := cookiejar.New(nil)
	return browser{a.url, address, &http.Client{Jar: jar, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}}
}

func (b browser) post(path, body string) reply {
	return send(b.client, http.MethodPost, b.site+path, body, "X-Forwarded-For", b.address, "Referer", b.site+"/", "Content-Type", "application/x-www-form-urlencoded")
}

var csrfField = regexp.MustCompile(`name="(_csrf|csrfmiddlewaretoken)" value="([^"]+)"`)

// submit loads a form first, for its token.
func (b browser) submit(path, fields string) reply {
	if token := csrfField.FindStringSubmatch(send(b.client, http.MethodGet, b.site+path, "", "X-Forwarded-For", b.address).body); token != nil {
		fields += "&" + token[1] + "=" + url.QueryEscape(token[2])
	}
	return b.post(path, fields)
}

func tryWordPress(t *testing.T) {
	a, database := behindRecipe(t, "logins", "WordPress"), testserver.Port(t)
	me, err := user.Current()
	if err != nil {
		t.Fatal(err)
	}
	data := []string{"--no-defaults", "--user=" + me.Username, "--datadir=" + a.dir + "/data"}
	a.run(append([]string{"mariadb-install-db"}, data...)...)
	a.start(database, append(append([]string{"mariadbd"}, data...), "--skip-grant-tables", "--bind-address=127.0.0.1", "--port="+strconv.Itoa(database), "--socket="+a.dir+"/socket")...)
	a.run("cp", "-rL", "/usr/share/wordpress", ".")
	a.create("wordpress/wp-config.php", fmt.Sprintf(`<?php
		define('DB_HOST', '%s'); define('DB_NAME', 'test'); define('DB_USER', 'root'); define('DB_PASSWORD', '');
		define('WP_HTTP_BLOCK_EXTERNAL', true); define('DISABLE_WP_CRON', true);
		$table_prefix = 'wp_';
		require_once ABSPATH . 'wp-settings.php';`, testserver.Address(database)))
	a.create("wordpress/wp-content/mu-plugins/offline.php", `<?php
		add_filter('pre_wp_mail', '__return_true');
		add_filter('pre_http_request', fn() => new WP_Error('offline'));`)
	a.start(a.backend, "php-cgi", "-b", testserver.Address(a.backend))

	owner, guesser := a.browserAt("192.0.2.1"), a.browserAt("192.0.2.2")
	contains(t, owner.post("/wp-admin/install.php?step=2", "weblog_title=Blog&user_name=ada&admin_email=ada@example.com&pw_weak=1&admin_password="+rightPassword+"&admin_password2="+rightPassword).body, "Success")
	xmlrpc := func(b browser, password string) reply {
		return b.post("/xmlrpc.php", "<methodCall><methodName>wp.getUsersBlogs</methodName><params><param><value>ada</value></param><param><value>"+password+"</value></param></params></methodCall>")
	}
	a.expectRun("guesses", map[int]int{200: 20, 429: 5}, func() reply { return guesser.post("/wp-login.php", "log=ada&pwd=wrong") })
	a.expectRun("the guesser's right password over XML-RPC", map[int]int{429: 1}, func() reply { return xmlrpc(guesser, rightPassword) })
	a.expectRun("guesses over XML-RPC", map[int]int{200: 20, 429: 5}, func() reply { return xmlrpc(a.browserAt("192.0.2.3"), "wrong") })
	a.expectRun("the owner's logins", map[int]int{302: 25}, func() reply { return owner.post("/wp-login.php", "log=ada&pwd="+rightPassword) })
	a.expectRun("a lost password", map[int]int{302: 1}, func() reply { return owner.post("/wp-login.php?action=lostpassword", "user_login=ada") })
	a.expectRun("a protected post", map[int]int{302: 1}, func() reply { return owner.post("/wp-login.php?action=postpass", "post_password=any") })
	contains(t, xmlrpc(owner, rightPassword).body, "isAdmin")
}

func tryGitea(t *testing.T) {
	a, gitea := behindRecipe(t, "logins", "Gitea or Forgejo"), testserver.Program(t, "GITEA", "gitea")
	a.create("custom/conf/app.ini", fmt.Sprintf("I_AM_BEING_UNSAFE_RUNNING_AS_ROOT=true\n[server]\nHTTP_ADDR=127.0.0.1\nHTTP_PORT=%d\nROOT_URL=%s\nDISABLE_SSH=true\nOFFLINE_MODE=true\n"+
		"[database]\nDB_TYPE=sqlite3\n[security]\nINSTALL_LOCK=true\n[repository]\nENABLE_PUSH_CREATE_USER=true\n[cron.update_checker]\nENABLED=false\n", a.backend, a.url))
	a.run(gitea, "-w", a.dir, "migrate")
	a.run(gitea, "-w", a.dir, "admin", "user", "create", "--username=ada", "--password="+rightPassword, "--email=ada@example.com", "--must-change-password=false")
	a.start(a.backend, gitea, "-w", a.dir, "web")

	host := testserver.Address(a.port)
	remote := "http://ada:" + rightPassword + "@" + host + "/ada/code.git"
	a.run("git", "init", "code")
	a.run("git", "-C", "code", "-c", "user.name=Ada", "-c", "user.email=ada@example.com", "commit", "--allow-empty", "-m", "First")
	a.run("git", "-C", "code", "push", remote, "HEAD:refs/heads/main")
	for range 25 {
		a.run("git", "ls-remote", remote)
	}
	a.createImage("image", 25)
	a.run("skopeo", "--insecure-policy", "copy", "--dest-tls-verify=false", "--dest-creds=ada:"+rightPassword, "dir:image", "docker://"+host+"/ada/image:1")
	a.run("skopeo", "--insecure-policy", "copy", "--src-tls-verify=false", "--src-creds=ada:"+rightPassword, "docker://"+host+"/ada/image:1", "dir:pulled")
	t.Log("git's push and 25 fetches, and the push and pull of an image with 25 layers, have worked")

	guesser := a.browserAt("192.0.2.2")
	a.expectRun("guesses at the form", map[int]int{200: 20, 429: 5}, func() reply { return guesser.submit("/user/login", "user_name=ada&password=wrong") })
	for i, path := range []string{"/ada/code.git/info/refs?service=git-upload-pack", "/v2/token", "/api/v1/user"} {
		a.expectRun("guesses at "+path, map[int]int{401: 20, 429: 5}, func() reply {
			return a.get(path, "X-Forwarded-For", fmt.Sprint("203.0.113.", i), "Authorization", "basic "+base64.StdEncoding.EncodeToString([]byte("ada:wrong")))
		})
	}
	a.expectRun("the owner's logins", map[int]int{303: 25}, func() reply {
		return a.browserAt("192.0.2.1").submit("/user/login", "user_name=ada&password="+rightPassword)
	})
}

// createImage writes a container image in skopeo's dir format.
func (a *application) createImage(dir string, layers int) {
	blob := func(mediaType, content string) string {
		sum := fmt.Sprintf("%x", sha256.Sum256([]byte(content)))
		a.create(dir+"/"+sum, content)
		return fmt.Sprintf(`{"mediaType": "application/vnd.oci.image.%s", "digest": "sha256:%s", "size": %d}`, mediaType, sum, len(content))
	}
	var blobs []string
	for i := range layers {
		var layer bytes.Buffer
		archive := tar.NewWriter(&layer)
		_, _ = archive.WriteHeader(&tar.Header{Name: strconv.Itoa(i)}), archive.Close() // a buffer never fails
		blobs = append(blobs, blob("layer.v1.tar", layer.String()))
	}
	a.create(dir+"/version", "Directory Transport Version: 1.1\n")
	a.create(dir+"/manifest.json", fmt.Sprintf(`{"schemaVersion": 2, "mediaType": "application/vnd.oci.image.manifest.v1+json", "config": %s, "layers": [%s]}`,
		blob("config.v1+json", `{"architecture": "amd64", "os": "linux"}`), strings.Join(blobs, ",")))
}

func testdata(t *testing.T, name string) string {
	path, err := filepath.Abs(filepath.Join("testdata", name))
	if err != nil {
		t.Fatal(err)
	}
	return path
}

func tryDjango(t *testing.T) {
	a := behindRecipe(t, "logins", "Django")
	a.start(a.backend, "/usr/bin/python3", testdata(t, "django_site.py"), testserver.Address(a.backend))
	a.expectRun("the owner's logins", map[int]int{302: 25}, func() reply {
		return a.browserAt("192.0.2.1").submit("/admin/login/", "username=ada&password="+rightPassword)
	})
	guesser, tries := a.browserAt("192.0.2.2"), 0
	a.expectRun("guesses at many accounts", map[int]int{200: 20, 429: 5}, func() reply {
		tries++
		return guesser.submit("/admin/login/", fmt.Sprint("password=wrong&username=user", tries))
	})

	// Django redirects any POST of a user who is signed in, whichever account it names.
	insider := a.browserAt("192.0.2.3")
	insider.submit("/accounts/login/", "username=bob&password="+rightPassword)
	a.expectRun("guesses at one account, from many addresses, with an insider's help", map[int]int{200: 9, 429: 21}, func() reply {
		if tries++; (tries-26)%4 == 0 {
			cookies := insider.client.Jar.Cookies(&url.URL{Scheme: "http", Host: testserver.Address(a.port)})
			for _, cookie := range cookies {
				if cookie.Name == "csrftoken" {
					insider.post("/accounts/login/", "username=ada&csrfmiddlewaretoken="+cookie.Value)
				}
			}
		}
		return a.browserAt(fmt.Sprint("203.0.113.", tries)).submit("/accounts/login/", "username=ada&password=wrong")
	})
}

func tryMCP(t *testing.T) {
	a, script := behindRecipe(t, "tokens", "An MCP server"), testdata(t, "mcp.cjs")
	a.start(a.backend, "node", script, "serve", strconv.Itoa(a.backend))
	succeeded := a.run("node", script, "call", a.url+"/mcp")
	if t.Logf("beside five idle sessions, %s of 35 calls succeed", succeeded); succeeded != "30" {
		t.Error("want 30")
	}
}
