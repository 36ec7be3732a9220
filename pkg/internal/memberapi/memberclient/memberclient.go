// Package memberclient reads and writes memberapi's resources. It is apart from
// that package because agents need no such client, and gentype is large.
package memberclient

import (
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/gentype"
	"k8s.io/client-go/rest"

	"culvert.dev/culvert/pkg/internal/memberapi"
)

// Client reads and writes MemberClusters.
type Client = gentype.ClientWithList[*memberapi.MemberCluster, *memberapi.MemberClusterList]

// New returns a client for the cluster that config leads to.
func New(config *rest.Config) (*Client, error) {
	client, codec, err := restClient(config)
	if err != nil {
		return nil, err
	}
	return gentype.NewClientWithList(memberapi.Resource, client, codec, "",
		func() *memberapi.MemberCluster { return &memberapi.MemberCluster{} },
		func() *memberapi.MemberClusterList { return &memberapi.MemberClusterList{} }), nil
}

// ForRecords returns a client for JoinRecords, with a rate limit of its own.
func ForRecords(config *rest.Config) (*gentype.Client[*memberapi.JoinRecord], error) {
	client, codec, err := restClient(config)
	if err != nil {
		return nil, err
	}
	return gentype.NewClient("joinrecords", client, codec, "", func() *memberapi.JoinRecord { return &memberapi.JoinRecord{} }), nil
}

func restClient(config *rest.Config) (*rest.RESTClient, runtime.ParameterCodec, error) {
	version := schema.GroupVersion{Group: memberapi.Group, Version: memberapi.Version}
	scheme := runtime.NewScheme()
	scheme.AddKnownTypes(version, &memberapi.MemberCluster{}, &memberapi.MemberClusterList{}, &memberapi.JoinRecord{})
	metav1.AddToGroupVersion(scheme, version)

	config = rest.CopyConfig(config)
	config.APIPath, config.GroupVersion = "/apis", &version
	config.ContentType, config.AcceptContentTypes = runtime.ContentTypeJSON, runtime.ContentTypeJSON
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	client, err := rest.RESTClientFor(config)
	if err != nil {
		return nil, nil, fmt.Errorf("making the client for %s: %w", memberapi.Group, err)
	}
	return client, runtime.NewParameterCodec(scheme), nil
}
