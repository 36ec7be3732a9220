package plugin

import (
	"errors"
	"fmt"
	"net/url"

	"github.com/spf13/cobra"

	"culvert.dev/culvert/pkg/plugin/internal/cluster"
)

const whoseCredential = `
The member's apiserver authenticates each caller itself, so give it a credential
of the member's own. Flags such as --token and --kubeconfig are for the hub.`

func (p *plugin) clusterKubeconfigCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "kubeconfig NAME",
		Short: "Print a kubeconfig with which programs inside the hub reach a member",
		Long:  "Print a kubeconfig with which programs inside the hub reach a member." + whoseCredential,
		Example: `  # For a controller in the hub, with a token that the member made
  kubectl --context shop-1 create token deployer | kubectl culvert cluster kubeconfig shop-1 --member-token-file - > shop-1.yaml

  # As a cluster Secret for Argo CD
  kubectl culvert cluster kubeconfig shop-1 --member-token-file token -o argocd | kubectl -n argocd apply -f -`,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: p.completeMembers,
	}
	access := p.addAccessFlags(command)
	output := addFormat(command, "kubeconfig", "argocd")
	proxyURL := command.Flags().String("proxy-url", "", "Where the program finds the members' port (default: at Service culvert)")
	command.RunE = func(command *cobra.Command, args []string) error {
		if parsed, err := url.Parse(*proxyURL); *proxyURL != "" && (err != nil || parsed.Scheme != "http" && parsed.Scheme != "https" || parsed.Host == "") {
			return errors.New("--proxy-url: want http://HOST:PORT")
		}
		member, err := access(args[0])
		if err == nil && *proxyURL == "" {
			*proxyURL, err = member.ProxyURL(command.Context())
		}
		switch {
		case err != nil:
			return err
		case output.chosen == "argocd":
			return member.ArgoCD(*proxyURL)
		}
		return member.Kubeconfig(*proxyURL)
	}
	return command
}

func (p *plugin) clusterProxyCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "proxy NAME",
		Short: "Serve a member's API on this machine, through the hub's apiserver",
		Long: `Serve a member's API on this machine's loopback, through the hub's apiserver, and
print a kubeconfig for it. In the hub, it needs what ClusterRole culvert-member-user allows.` + whoseCredential,
		Example: `  kubectl culvert cluster proxy shop-1 --member-kubeconfig shop-1-admin.yaml > shop-1.yaml &
  kubectl --kubeconfig shop-1.yaml get pods`,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: p.completeMembers,
	}
	access := p.addAccessFlags(command)
	port := command.Flags().Uint16P("port", "p", 0, "The port on 127.0.0.1 (default: any that is free)")
	command.RunE = func(command *cobra.Command, args []string) error {
		member, err := access(args[0])
		if err != nil {
			return err
		}
		return member.Proxy(command.Context(), *port)
	}
	return command
}

// addAccessFlags returns a function that finds a member, and the credential for it that the flags name.
func (p *plugin) addAccessFlags(command *cobra.Command) func(name string) (*cluster.Access, error) {
	tokenFile := command.Flags().String("member-token-file", "", "A file, or - for standard input, with a bearer token that the member accepts")
	kubeconfig := command.Flags().String("member-kubeconfig", "", "A kubeconfig of the member's, whose current user to copy")
	command.MarkFlagsMutuallyExclusive("member-token-file", "member-kubeconfig")
	return func(name string) (*cluster.Access, error) {
		member, err := p.member(command, name, false)
		if err != nil {
			return nil, err
		}
		if member.Culvert != nil && !member.Culvert.TakesMembers() {
			return nil, cluster.ErrOff
		}
		access, err := member.Access(command.Context())
		switch {
		case err != nil:
			return nil, err
		case *tokenFile != "":
			if access.Credential, err = cluster.TokenFrom(*tokenFile, p.In); err != nil {
				return nil, fmt.Errorf("--member-token-file: %w", err)
			}
		case *kubeconfig != "":
			if access.Credential, err = cluster.UserFrom(*kubeconfig, access.CA()); err != nil {
				return nil, fmt.Errorf("--member-kubeconfig: %w", err)
			}
		}
		return access, nil
	}
}
