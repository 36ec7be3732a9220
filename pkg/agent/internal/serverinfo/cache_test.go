package serverinfo

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/internal/pki/pkitest"
	"culvert.dev/culvert/pkg/internal/protocol"
)

type api struct {
	mu    sync.Mutex
	data  map[string]string
	reads int
}

func (a *api) Get(context.Context, string, metav1.GetOptions) (*corev1.ConfigMap, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.reads++; a.data == nil {
		return nil, errors.New("no route to host")
	}
	return &corev1.ConfigMap{Data: a.data}, nil
}

func (a *api) publish(trust *pki.Trust, addresses string) (revision string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.data = trust.InfoData()
	a.data[pki.InfoAddressesKey] = addresses
	info, _ := pki.ParseInfo(a.data)
	return info.Revision
}

// readsIn returns how often the ConfigMap is read in the time to come.
func (a *api) readsIn(span time.Duration) int {
	a.mu.Lock()
	a.reads = 0
	a.mu.Unlock()
	time.Sleep(span)
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.reads
}

func TestTheCopyIsReadOnlyWhenItMayBeStale(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		trust, server, dir := pkitest.New(t).Trust(), &api{}, t.TempDir()
		cache := FromConfigMap(t.Context(), server, dir)
		renewals := make(chan struct{})
		go cache.Run(t.Context(), func() <-chan struct{} { return renewals }, func(*pki.Info) {})
		expect := func(d *Cache, want string) {
			t.Helper()
			if got := fmt.Sprint(d.Addresses()); !strings.Contains(got, want) {
				t.Errorf("got %s, want %s", got, want)
			}
		}

		time.Sleep(time.Hour)
		expect(cache, "set the chart's agent.apiServer")
		revision := server.publish(trust, "one\nquic://later\n")
		time.Sleep(maxFirstPause)
		expect(cache, "[one:10262]")

		cache.Greeted(protocol.Greeting{Info: revision})
		synctest.Wait()
		if reads := server.readsIn(24 * time.Hour); reads != 0 {
			t.Errorf("a linked agent read %d times in a day", reads)
		}

		cache.Greeted(protocol.Greeting{Info: server.publish(trust, "two")})
		if reads := server.readsIn(time.Hour); reads != 1 {
			t.Errorf("a change took %d reads", reads)
		}
		expect(cache, "[two:10262]")

		renewals <- struct{}{}
		if reads := server.readsIn(time.Hour); reads != 1 {
			t.Errorf("a renewal took %d reads", reads)
		}

		cache.Failed(errors.New("no route to host"))
		if reads := server.readsIn(time.Hour); reads > 60 {
			t.Errorf("an unlinked agent read %d times in an hour", reads)
		}
		server.publish(trust, "three:443")
		time.Sleep(maxPause)
		expect(cache, "[three:443]")
		expect(FromConfigMap(t.Context(), &api{}, dir), "[three:443]")

		server.publish(pkitest.New(t).Trust(), "four:443")
		cache.Failed(fmt.Errorf("the handshake: %w", x509.UnknownAuthorityError{}))
		time.Sleep(time.Second)
		expect(cache, "[four:443]")
	})
}
