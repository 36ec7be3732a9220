//go:build e2e && long

package e2e

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os/exec"
	"strings"
	"testing"
	"time"

	"culvert.dev/culvert/test/lab"
)

// A waitingCaller is open when an outage begins.
type waitingCaller struct {
	*activity
	// outlasts is what docs/outages.md says of it.
	outlasts bool
	// goesOn shows that it still works.
	goesOn func(*testing.T)
}

// TestCallersInALongOutage checks the table in docs/outages.md. It is too slow for "make test-long".
func TestCallersInALongOutage(t *testing.T) {
	const node, outage = lab.EdgeA, 150 * time.Second // It links through the apiserver, and the member directly.
	begin(t)
	awaitShop := bootShop(t)
	upgrade(t, "--set", fmt.Sprintf("link.resumeWindow=10m,members.enabled=true,ports.connect={%d}", shellPort))
	removeMembersAtEnd(t)
	s := awaitShop()
	runPrinted(t, s.Admin, clusterCommand(t, "add", shopName), "")
	eventually(t, "the member", memberIs(t, shopName, "2 True/Linked True/Ready"))
	callers := append(s.waitingCallers(t), echoingCallers(t, node)...)

	bench := newWorkbench(t, node)
	log := bench.follow(t)
	log.awaitMore(t)
	callers = append(callers, waitingCaller{log.activity, false, log.awaitMore})
	restoreLine := slowLine(t, node, lab.Line{BitsPerSecond: 4e6, RoundTrip: 20 * time.Millisecond})
	for _, websockets := range []bool{true, false} {
		original, setting := bench.newSample(t, 48<<20), fmt.Sprint("KUBECTL_REMOTE_COMMAND_WEBSOCKETS=", websockets)
		up, down := bench.upload(t, original, setting), bench.download(t, original, setting)
		for _, c := range []fileCopy{up, down} {
			c.name += " with " + setting
			c.awaitMore(t)
			callers = append(callers, waitingCaller{c.activity, !websockets || c == down, c.finish})
		}
	}

	for _, site := range []string{node, shopNode} {
		filter(t, cluster.Site(site).Host, "drop")
	}
	began, ended := time.Now(), map[string]time.Duration{}
	for ; time.Since(began) < outage; time.Sleep(time.Second) {
		for _, c := range callers {
			if c.hasEnded() && ended[c.name] == 0 {
				ended[c.name] = time.Since(began)
				t.Logf("%s ended after %.0f s (error: %v): %s", c.name, ended[c.name].Seconds(), c.err, lab.Tail(c.printed(), 1))
			}
		}
	}
	if row := statusRows(t, node)[node]; row.Link != "Down" || row.Streams == 0 {
		t.Errorf("status does not show the waiting streams: %+v", row)
	}
	check(t, errors.Join(cluster.Site(node).Heal(t.Context()), cluster.Site(shopNode).Heal(t.Context()), restoreLine()))
	for _, c := range callers {
		t.Run(c.name, func(t *testing.T) {
			if outlasted := ended[c.name] == 0; outlasted != c.outlasts {
				t.Errorf("it outlasted the outage: %t", outlasted)
			} else if outlasted {
				c.goesOn(t)
			}
		})
	}
}

// startEchoing runs a command whose input comes back as its output.
func startEchoing(t *testing.T, name string, outlasts bool, cmd *exec.Cmd, environment ...string) waitingCaller {
	t.Helper()
	cmd.Env = append(cmd.Env, environment...)
	input, err := cmd.StdinPipe()
	check(t, err)
	a, sent := startActivity(t, strings.Join(append([]string{name}, environment...), " with "), cmd), 0
	echo := func(t *testing.T) {
		sent++
		fmt.Fprintln(input, "line", sent)
		a.await(t, func() error { return contains(a.printed(), fmt.Sprintln("line", sent)) })
	}
	echo(t)
	return waitingCaller{a, outlasts, echo}
}

func echoingCallers(t *testing.T, node string) (callers []waitingCaller) {
	ctx := t.Context()
	for _, websockets := range []string{"true", "false"} {
		pod := lab.BusyboxPod("echo-"+websockets, node, "sh", "-c", "nc -ll -p 7 -e cat & exec cat")
		pod.Spec.Containers[0].Stdin = true
		runPod(t, pod)
		setting := "KUBECTL_REMOTE_COMMAND_WEBSOCKETS=" + websockets
		callers = append(callers,
			startEchoing(t, "exec", true, cluster.Kubectl(ctx, "exec", "-i", pod.Name, "--", "cat"), setting),
			startEchoing(t, "attach", true, cluster.Kubectl(ctx, "attach", "-i", pod.Name), setting))

		forward := cluster.Kubectl(ctx, "port-forward", pod.Name, ":7")
		setting = "KUBECTL_PORT_FORWARD_WEBSOCKETS=" + websockets
		forward.Env = append(forward.Env, setting)
		_, port, _ := strings.Cut(strings.Fields(startStream(t, forward).expect(t, "Forwarding from 127.0.0.1:"))[2], ":")
		client := cluster.ControlPlane().Command(ctx, "bash", "-c", `exec 3<>/dev/tcp/127.0.0.1/$0; cat <&0 >&3 & exec cat <&3`, port)
		callers = append(callers, startEchoing(t, "port-forward", true, client, setting))
	}

	serve(t, cluster.Host(node), at(cluster.Host(node).IPv4(), shellPort), func(conn net.Conn) { io.Copy(conn, conn) })
	eventually(t, "the port to reach both sides", func() error {
		_, _, err := tryPlugin(t, "connect", node, fmt.Sprint(shellPort))
		return err
	})
	connect := cluster.ControlPlane().Command(ctx, builtProgram(t, "kubectl-culvert"), "--kubeconfig", cluster.AdminKubeconfig(), "connect", node, fmt.Sprint(shellPort))
	return append(callers, startEchoing(t, "connect", true, connect))
}

func (s *shop) waitingCallers(t *testing.T) (callers []waitingCaller) {
	kubeconfig := savedForHost(t, clusterCommand(t, "kubeconfig", shopName, "--member-kubeconfig", s.AdminKubeconfig()))
	in := func(args ...string) *exec.Cmd {
		return cluster.Kubectl(t.Context(), append([]string{"--kubeconfig", kubeconfig}, args...)...)
	}
	for setting, outlasts := range map[string]bool{"KUBECTL_REMOTE_COMMAND_WEBSOCKETS=true": false, "KUBECTL_REMOTE_COMMAND_WEBSOCKETS=false": true} {
		callers = append(callers, startEchoing(t, "exec in a member", outlasts, in("exec", "-i", lab.PodOn(shopNode), "--", "cat"), setting))
	}
	for seconds, outlasts := range map[string]bool{"30": false, "0": true} {
		cmd, setting := in("get", "configmaps", "--watch", "-o", "name"), "HTTP2_READ_IDLE_TIMEOUT_SECONDS="+seconds
		cmd.Env = append(cmd.Env, setting)
		watch := startActivity(t, "a watch in a member with "+setting, cmd)
		watch.await(t, func() error { return contains(watch.printed(), "kube-root-ca.crt") })
		callers = append(callers, waitingCaller{watch, outlasts, func(t *testing.T) {
			s.admin(t, "create", "configmap", "afterwards")
			watch.await(t, func() error { return contains(watch.printed(), "afterwards") })
		}})
	}
	return callers
}
