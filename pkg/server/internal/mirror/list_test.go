package mirror

import (
	"context"
	"errors"
	"strconv"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
)

// pagedAPI honours a limit as an apiserver does, and fails once between two pages.
type pagedAPI struct {
	count, largestPage int
	failed             bool
	watchedFrom        chan string
}

func (a *pagedAPI) List(_ context.Context, options metav1.ListOptions) (*corev1.NodeList, error) {
	first, _ := strconv.Atoi(options.Continue)
	if first > 0 && !a.failed {
		a.failed = true
		return nil, errors.New("away")
	}
	page, end := &corev1.NodeList{ListMeta: metav1.ListMeta{ResourceVersion: "7"}}, a.count
	if next := first + int(options.Limit); options.Limit > 0 && options.ResourceVersion != "0" && next < end {
		page.Continue, end = strconv.Itoa(next), next
	}
	for i := first; i < end; i++ {
		page.Items = append(page.Items, corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: strconv.Itoa(i), Generation: int64(i)}})
	}
	a.largestPage = max(a.largestPage, len(page.Items))
	return page, nil
}

func (a *pagedAPI) Watch(_ context.Context, options metav1.ListOptions) (watch.Interface, error) {
	a.watchedFrom <- options.ResourceVersion
	return watch.NewRaceFreeFake(), nil
}

func TestMirrorListsInPages(t *testing.T) {
	api := &pagedAPI{count: 2*pageSize + 1, watchedFrom: make(chan string, 1)}
	mirror := New(api, Selection{}, func(n *corev1.Node) int64 { return n.Generation }, func(string) {})
	ctx, cancel := context.WithCancel(t.Context())
	var from string
	go func() {
		from = <-api.watchedFrom
		cancel()
	}()
	mirror.Run(ctx)

	last, _ := mirror.Get(strconv.Itoa(2 * pageSize))
	if got := len(mirror.Snapshot()); got != api.count || last != 2*pageSize {
		t.Errorf("holds %d values, the last %d; want %d and %d", got, last, api.count, 2*pageSize)
	}
	if api.largestPage != pageSize || from != "7" {
		t.Errorf("read %d objects at once and watched from version %q; want %d and the list's", api.largestPage, from, pageSize)
	}
}
