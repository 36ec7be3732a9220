//go:build e2e && long

package e2e

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"k8s.io/client-go/tools/clientcmd"

	"culvert.dev/culvert/test/lab"
)

// A handOverStep brings a hand-over to a point, and holds it there by stopping one of the processes.
type handOverStep struct {
	name  string
	reach func(t *testing.T, old, fresh, peer *process)
	// spares names the process whose death at this step must end no stream.
	spares string
}

var handOverSteps = []handOverStep{
	{"standing by", func(*testing.T, *process, *process, *process) {}, "new"},
	{"asking the standby", func(t *testing.T, old, fresh, _ *process) { askStandby(t, old, fresh) }, ""},
	{"before the state", func(t *testing.T, old, fresh, _ *process) { answerOld(t, old, fresh) }, ""},
	{"with the state under way", func(t *testing.T, old, fresh, _ *process) {
		answerOld(t, old, fresh)
		fresh.signal(syscall.SIGSTOP)
		old.signal(syscall.SIGCONT)
		fresh.awaitUnread(t)
	}, ""},
	{"draining", func(t *testing.T, old, _, peer *process) {
		peer.signal(syscall.SIGSTOP) // So the link's bytes still pass through the old process.
		old.signal(syscall.SIGTERM)
		old.awaitLog(t, "Handed over; draining")
	}, "old"},
}

func askStandby(t *testing.T, old, fresh *process) {
	fresh.signal(syscall.SIGSTOP)
	old.signal(syscall.SIGTERM)
	old.awaitLog(t, "Handing over")
	fresh.awaitUnread(t)
}

func answerOld(t *testing.T, old, fresh *process) {
	askStandby(t, old, fresh)
	old.signal(syscall.SIGSTOP)
	fresh.signal(syscall.SIGCONT)
	fresh.awaitLog(t, "Taking over")
}

// TestLongKilledInAHandOver runs both programs outside pods, so that no kubelet's back-off slows it.
func TestLongKilledInAHandOver(t *testing.T) {
	begin(t)
	pair := newLoosePair(t)
	for c, other := range map[component]component{server: agent, agent: server} {
		for _, step := range handOverSteps {
			for _, victim := range []string{"old", "new"} {
				t.Run(fmt.Sprintf("the %s %s, %s", victim, c, step.name), func(t *testing.T) {
					running := pair.startBoth(t)
					streams := pair.far.open(t)
					old, fresh, peer := running[c], pair.start(t, c), running[other]
					old.awaitLog(t, "stands by")

					step.reach(t, old, fresh, peer)
					map[string]*process{"old": old, "new": fresh}[victim].kill()
					killed := time.Now()
					for _, each := range []*process{old, fresh, peer} {
						each.signal(syscall.SIGCONT)
					}
					if victim == "new" {
						pair.start(t, c) // As the kubelet would.
					}

					check(t, promptly(t, pair.far.ask))
					back := time.Since(killed)
					whole, reset := streams.finish(t)
					check(t, promptly(t, pair.far.ask))
					t.Logf("reachable after %s; %d streams whole and %d reset, after %s", back.Round(10*time.Millisecond), whole, reset, time.Since(killed).Round(10*time.Millisecond))
					if reset > 0 && victim == step.spares {
						t.Error("that should have ended no stream")
					}
					if time.Since(killed) > heartbeatPeriod {
						t.Error("that took so long that a timer may have done it")
					}
				})
			}
		}
	}
	t.Run("a reload", pair.testReload)
}

// testReload plays systemd's part in the unit's ExecReload.
func (p *loosePair) testReload(t *testing.T) {
	old := p.startBoth(t)[agent]
	streams := p.far.open(t)
	notices, err := net.ListenPacket("unixgram", filepath.Join(t.TempDir(), "notify"))
	check(t, err)
	defer notices.Close()
	reload := func(flags ...string) error {
		cmd := p.command(t, agent, append([]string{"reload"}, flags...)...)
		cmd.Env = append(cmd.Env, fmt.Sprint("MAINPID=", old.cmd.Process.Pid), fmt.Sprint("NOTIFY_SOCKET=", notices.LocalAddr()))
		return cmd.Run()
	}
	if reload("--no-such-flag") == nil || old.hasEnded() {
		t.Fatal("a reload to an agent that cannot start should fail, and leave the old one")
	}

	check(t, reload())
	notice, fresh := make([]byte, 100), 0
	size, _, err := notices.ReadFrom(notice)
	check(t, err)
	_, err = fmt.Sscanf(string(notice[:size]), "MAINPID=%d", &fresh)
	check(t, err)
	defer syscall.Kill(fresh, syscall.SIGKILL)
	check(t, old.awaitEnd(t, time.Minute))
	check(t, p.far.ask())
	if _, reset := streams.finish(t); reset > 0 {
		t.Errorf("%d streams were reset", reset)
	}
}

// promptly is eventually for steps that a process waits only a moment for.
func promptly(t *testing.T, f func() error) (err error) {
	for began := time.Now(); time.Since(began) < 30*time.Second && t.Context().Err() == nil; time.Sleep(5 * time.Millisecond) {
		if err = f(); err == nil {
			break
		}
	}
	return err
}

// A loosePair is a server and an agent that link only to each other, each on a host of its own.
type loosePair struct {
	hosts map[component]*lab.Host
	flags map[component][]string
	far   *checkedPort
}

func newLoosePair(t *testing.T) *loosePair {
	const port = 9403
	address := netip.MustParseAddr("192.168.77.10") // No machine has it.
	host, a := addHost(t, "loose-server", lab.Cloud), newLooseAgent(t, "loose-agent", true)
	kubectl(t, "patch", "node", a.Name, "--subresource=status", "--patch", fmt.Sprintf(`{"status": {"addresses": [{"type": "InternalIP", "address": "%s"}]}}`, address))
	ports := t.TempDir()
	check(t, os.WriteFile(filepath.Join(ports, "https-proxy-ports"), fmt.Append(nil, port), 0o600))

	// The server claims what a pod's token would say.
	config, err := clientcmd.LoadFromFile(cluster.AdminKubeconfig())
	check(t, err)
	for _, user := range config.AuthInfos {
		user.Impersonate = "system:serviceaccount:" + lab.Namespace + ":culvert-server"
		user.ImpersonateUserExtra = map[string][]string{"authentication.kubernetes.io/pod-name": {host.Name}, "authentication.kubernetes.io/node-name": {host.Name}}
	}
	check(t, clientcmd.WriteToFile(*config, host.Path("kubeconfig")))

	p := &loosePair{
		hosts: map[component]*lab.Host{server: host, agent: a.Host},
		// A server that cannot read its DaemonSet leaves its rules to the next, as a pod does in an upgrade.
		flags: map[component][]string{
			server: {"--kubeconfig=" + host.Path("kubeconfig"), "--ports-dir=" + ports, fmt.Sprint("--intercept-ports=", port), "--shutdown-grace=0s", "--daemonset=unknown"},
			agent:  {"--kubeconfig=" + a.kubeconfig, "--ports-dir=" + ports, "--server-address=" + host.IPv4().String()},
		},
		far: serveChecked(t, a.Host, host, netip.AddrPortFrom(address, port)),
	}
	t.Run("both get their certificates", func(t *testing.T) { p.startBoth(t) })
	// From here on the agent cannot turn to the cluster's own server.
	filter(t, a.Host, fmt.Sprintf("tcp dport %d reject with tcp reset", lab.APIServerPort))
	return p
}

func (p *loosePair) startBoth(t *testing.T) map[component]*process {
	running := map[component]*process{server: p.start(t, server)}
	check(t, promptly(t, func() error {
		_, err := status(server, p.hosts[server].Name, "/readyz")
		return err
	}))
	running[agent] = p.start(t, agent)
	check(t, promptly(t, p.far.ask))
	return running
}

// A process ends with its test.
type process struct {
	*activity
	host *lab.Host
	cmd  *exec.Cmd
}

func (p *loosePair) command(t *testing.T, c component, first ...string) *exec.Cmd {
	host := p.hosts[c]
	return host.Command(t.Context(), builtProgram(t, "culvert-"+string(c)), slices.Concat(first, p.flags[c], []string{"--node-name=" + host.Name, "--state-dir=" + host.Path("state")})...)
}

func (p *loosePair) start(t *testing.T, c component) *process {
	cmd := p.command(t, c)
	started := &process{startActivity(t, string(c), cmd), p.hosts[c], cmd}
	t.Cleanup(func() {
		if started.kill(); t.Failed() {
			t.Logf("--- %s %d\n%s", c, cmd.Process.Pid, lab.Tail(started.printed(), 25))
		}
	})
	return started
}

// signal does nothing to a process that has ended.
func (p *process) signal(signal syscall.Signal) { p.cmd.Process.Signal(signal) }

func (p *process) kill() {
	p.signal(syscall.SIGKILL)
	<-p.ended
}

func (p *process) awaitLog(t *testing.T, wanted string) {
	t.Helper()
	check(t, promptly(t, func() error { return contains(p.printed(), wanted) }))
}

// awaitUnread waits until a Unix socket of the process holds bytes for it.
func (p *process) awaitUnread(t *testing.T) {
	t.Helper()
	check(t, promptly(t, func() error {
		sockets, err := p.host.Run(t.Context(), "ss", "--unix", "--processes", "--no-header", "state", "established")
		for line := range strings.Lines(sockets) {
			if strings.Contains(line, fmt.Sprintf("pid=%d,", p.cmd.Process.Pid)) && strings.Fields(line)[1] != "0" {
				return nil
			}
		}
		return errors.Join(err, fmt.Errorf("nothing waits for process %d in:\n%s", p.cmd.Process.Pid, sockets))
	}))
}
