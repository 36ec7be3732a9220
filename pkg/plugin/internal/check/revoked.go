package check

import (
	"context"
	"fmt"
	"strings"

	"culvert.dev/culvert/pkg/internal/nodeapi"
)

func (f *facts) gatherRevoked(ctx context.Context) error {
	name := f.culvert.Flags.Value("revoked-configmap")
	if name == "" {
		return nil
	}
	list, err := f.client.ConfigMaps.In(f.culvert.Namespace).Get(ctx, name)
	if list != nil {
		f.revokedList = list.Data
	}
	return err
}

// diagnoseRevoked returns the revoked nodes.
func (f *facts) diagnoseRevoked(d *diagnosis) []string {
	listed, err := nodeapi.ParseRevoked(f.revokedList)
	if name := f.culvert.Flags.Value("revoked-configmap"); name != "" && err != nil {
		d.add(failed, "RevokedListUnreadable", "", fmt.Sprintf("a server that starts will link no node, as it cannot read ConfigMap %s: %v", name, err),
			"run helm upgrade with --reuse-values, which restores it; after an edit by hand, Helm 4 needs --force-conflicts too")
	}
	flagged, _ := nodeapi.ParseRevoked(map[string]string{nodeapi.RevokedKey: strings.Join(f.culvert.Flags["revoked-nodes"], ",")})
	return append(listed, flagged...)
}
