package router

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/tools/record"

	"culvert.dev/culvert/pkg/internal/door"
	"culvert.dev/culvert/pkg/internal/route"
	"culvert.dev/culvert/pkg/server/internal/cluster"
	"culvert.dev/culvert/pkg/server/internal/report"
)

func TestClosingAPathInMidCopyResetsTheTarget(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	defer listener.Close()
	view := &cluster.View{Table: route.NewTable(nil, func(netip.Addr) bool { return false })}
	router := New(Options{
		View:     func() *cluster.View { return view },
		Reporter: report.New(t.Context(), prometheus.NewRegistry(), &record.FakeRecorder{}, nil),
	})
	request, _ := door.ParseRequest(door.Connect, listener.Addr().String())
	path, err := router.Open(t.Context(), request)
	check(err)
	check(path.Ready(t.Context()))
	target, err := listener.Accept()
	check(err)
	defer target.Close()

	caller, accepted := net.Pipe()
	defer caller.Close()
	joined := make(chan error, 1)
	go func() { joined <- path.Join(accepted) }()
	_, err = io.WriteString(caller, "half")
	check(err)
	_, err = io.ReadFull(target, make([]byte, len("half")))
	check(err)

	path.Close()
	if _, err := target.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the target read %v, want a reset", err)
	}
	if <-joined == nil {
		t.Error("Join reported a clean end")
	}
}
