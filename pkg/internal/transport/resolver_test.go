package transport

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"culvert.dev/culvert/test/testkit"
)

func TestASlowNameserverOnlyDelaysADial(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		want := netip.MustParseAddr("192.0.2.1")
		resolver := &Resolver{Lookup: func(ctx context.Context, _, _ string) ([]netip.Addr, error) {
			time.Sleep(31 * time.Second)
			return []netip.Addr{want}, ctx.Err()
		}}
		dial := func() ([]netip.Addr, error) {
			ctx, cancel := context.WithTimeout(t.Context(), 6*time.Second)
			defer cancel()
			return resolver.resolve(ctx, "cloud.example")
		}
		if _, err := dial(); err == nil || !strings.Contains(err.Error(), "lookup cloud.example: no answer yet") {
			t.Errorf("at first: %v", err)
		}
		for range 3 {
			time.Sleep(time.Minute)
			if got, err := dial(); err != nil || got[0] != want {
				t.Errorf("later: %v, %v", got, err)
			}
		}
		time.Sleep(time.Minute)
	})
}

func TestAnEarlierAnswerOutlastsItsNameserverButNotItsName(t *testing.T) {
	var failure error
	resolver := &Resolver{Lookup: func(context.Context, string, string) ([]netip.Addr, error) {
		return []netip.Addr{netip.MustParseAddr("192.0.2.1")}, failure
	}}
	testkit.Must(resolver.resolve(t.Context(), "cloud.example"))
	for _, gone := range []bool{false, true} {
		failure = &net.DNSError{IsNotFound: gone}
		if got, err := resolver.resolve(t.Context(), "cloud.example"); (len(got) == 0) != gone {
			t.Errorf("with the name gone %t: got %v, %v", gone, got, err)
		}
	}
}

func TestANameIsDialledAtWhicheverAddressAnswers(t *testing.T) {
	server := netip.MustParseAddrPort(serve(t, func(net.Conn) {}))
	dialer := &Dialer{Resolver: &Resolver{Lookup: func(_ context.Context, _, host string) ([]netip.Addr, error) {
		if host != "cloud.example" {
			return nil, &net.DNSError{Name: host, Err: "no such host"}
		}
		return []netip.Addr{netip.MustParseAddr("127.0.0.9"), server.Addr()}, nil
	}}}
	testkit.Must(dialer.Dial(t.Context(), Address{Host: "cloud.example", Port: server.Port()})).Close()

	// A failed dial is taken for a firewall's doing, which this is not.
	_, err := dialer.Dial(t.Context(), parse("typo.example"))
	if _, dialled := errors.AsType[*net.OpError](err); dialled || err == nil || !strings.Contains(err.Error(), "lookup typo.example: no such host; check the name") {
		t.Errorf("got %v", err)
	}
}
