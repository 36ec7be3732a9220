package kube

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"reflect"
	"strings"
	"testing"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"culvert.dev/culvert/test/testkit"
)

type typed[T Object] interface {
	Get(context.Context, string, metav1.GetOptions) (T, error)
	Create(context.Context, T, metav1.CreateOptions) (T, error)
	Update(context.Context, T, metav1.UpdateOptions) (T, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

func TestClientSendsAndReadsWhatClientGoDoes(t *testing.T) {
	requests := make(chan string, 4)
	// It answers a write with what was written, and refuses a read.
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		requests <- fmt.Sprintf("%s %s %v %q", r.Method, r.URL, r.Header, body)
		if w.Header().Set("Content-Type", r.Header.Get("Content-Type")); r.Method == http.MethodGet {
			w.Header().Set("Content-Type", runtime.ContentTypeJSON)
			w.WriteHeader(http.StatusForbidden)
			body = []byte(`{"kind": "Status", "apiVersion": "v1", "status": "Failure", "reason": "Forbidden", "message": "not you"}`)
		}
		w.Write(body)
	}))
	defer api.Close()
	config := &rest.Config{Host: api.URL, BearerToken: "secret", UserAgent: "agent", QPS: -1}
	config.ContentType = runtime.ContentTypeProtobuf
	ours, err := NewClient(config)
	testkit.Check(t, err)
	theirs := kubernetes.NewForConfigOrDie(config)

	core, named := theirs.CoreV1(), metav1.ObjectMeta{Name: "a"}
	compare(t, requests, ours.CSRs(), theirs.CertificatesV1().CertificateSigningRequests(), &certificatesv1.CertificateSigningRequest{ObjectMeta: named})
	compare(t, requests, ours.ConfigMaps("ns"), core.ConfigMaps("ns"), &corev1.ConfigMap{ObjectMeta: named})
	compare(t, requests, ours.Events("ns"), core.Events("ns"), &corev1.Event{ObjectMeta: named})
	compare(t, requests, ours.Namespaces(), core.Namespaces(), &corev1.Namespace{ObjectMeta: named})
	compare(t, requests, ours.Secrets("ns"), core.Secrets("ns"), &corev1.Secret{ObjectMeta: named})
	compare(t, requests, ours.Services("ns"), core.Services("ns"), &corev1.Service{ObjectMeta: named})
}

func compare[T Object](t *testing.T, requests chan string, ours Resource[T], theirs typed[T], object T) {
	sentBy := func(client typed[T]) string {
		created, err := client.Create(t.Context(), object, metav1.CreateOptions{})
		testkit.Check(t, err)
		updated, err := client.Update(t.Context(), created, metav1.UpdateOptions{})
		if err != nil || !reflect.DeepEqual(updated, object) {
			t.Fatalf("wrote %v, and read %v, %v", object, updated, err)
		}
		_, getErr := client.Get(t.Context(), "a", metav1.GetOptions{})
		_, watchErr := client.Watch(t.Context(), metav1.ListOptions{FieldSelector: "metadata.name=a", ResourceVersion: "0"})
		for _, err := range []error{getErr, watchErr} {
			if !apierrors.IsForbidden(err) || err.Error() != "not you" {
				t.Fatalf("a refusal for %T became %v", object, err)
			}
		}
		return strings.Join([]string{<-requests, <-requests, <-requests, <-requests}, "\n")
	}
	if got, want := sentBy(ours), sentBy(theirs); got != want {
		t.Errorf("sent\n%s\nwant\n%s", got, want)
	}
}
