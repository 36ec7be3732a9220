// Command konnectivityfleet runs one stock konnectivity agent for each address
// among its arguments, set up as konnectivity's own command does by default.
package main

import (
	"flag"
	"log"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"sigs.k8s.io/apiserver-network-proxy/cmd/agent/app/options"
	"sigs.k8s.io/apiserver-network-proxy/pkg/agent"
	"sigs.k8s.io/apiserver-network-proxy/pkg/util"
)

func main() {
	o := options.NewGrpcProxyAgentOptions()
	flag.StringVar(&o.ProxyServerHost, "server", "", "the server's address")
	flag.StringVar(&o.CaCert, "ca", "", "the CA's certificate")
	flag.StringVar(&o.AgentCert, "cert", "", "the agents' certificate")
	flag.StringVar(&o.AgentKey, "key", "", "the agents' key")
	perSecond := flag.Float64("rate", 400, "how many agents start in a second")
	flag.Parse()

	secure, err := util.GetClientTLSConfig(o.CaCert, o.AgentCert, o.AgentKey, o.ProxyServerHost, o.AlpnProtos)
	if err != nil {
		log.Fatal(err)
	}
	forever, pace := make(chan struct{}), rate.NewLimiter(rate.Limit(*perSecond), 10)
	for _, address := range flag.Args() {
		o.AgentID, o.AgentIdentifiers = address, "ipv4="+address
		clients := o.ClientSetConfig(
			grpc.WithTransportCredentials(credentials.NewTLS(secure)),
			grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: o.KeepaliveTime, PermitWithoutStream: true}),
		).NewAgentClientSet(forever, forever)
		clients.SetServerCounter(agent.NewAggregateServerCounter(nil, agent.NewResponseBasedCounter(clients), o.ServerCountSource))
		clients.Serve()
		time.Sleep(pace.Reserve().Delay())
	}
	<-forever
}
