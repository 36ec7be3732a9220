package plugin

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"text/tabwriter"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"culvert.dev/culvert/pkg/internal/memberapi"
	"culvert.dev/culvert/pkg/internal/statusapi"
	"culvert.dev/culvert/pkg/plugin/internal/install"
	"culvert.dev/culvert/pkg/plugin/internal/terminal"
)

// memberRow is one member cluster. Scripts read its JSON, so fields are added and never changed.
type memberRow struct {
	Name              string `json:"name"`
	Link              string `json:"link"`
	Agents            int    `json:"agents"`
	Healthy           string `json:"healthy"`
	KubernetesVersion string `json:"kubernetesVersion,omitempty"`
	ClusterID         string `json:"clusterID,omitempty"`
	// Reason says why it is not linked, or not healthy.
	Reason string `json:"reason,omitempty"`
	// Links has one entry for each linked agent.
	Links []memberLink `json:"links,omitempty"`
}

type memberLink struct {
	Replica string `json:"replica"`
	statusapi.Congestion
}

// members returns none if the user asked for certain nodes.
func (v *statusView) members(ctx context.Context) (rows []memberRow) {
	if !v.culvert.TakesMembers() || len(v.names) > 0 {
		return nil
	}
	all, err := v.client.ListMembers(ctx, v.selector)
	if err != nil {
		terminal.Warn(v.ErrOut, "%v", err)
	}
	if len(all) == 0 {
		return nil
	}
	links := v.memberLinks(ctx)
	for _, member := range all {
		r := describeMember(&member, v.unanswered)
		r.Links = links[member.Name]
		rows = append(rows, r)
	}
	return rows
}

// memberLinks takes the word of any one replica, since each knows of all links.
// That none answers is no news: the nodes' table has said so, or the servers are older.
func (v *statusView) memberLinks(ctx context.Context) map[string][]memberLink {
	if v.unanswered {
		return nil
	}
	replicas, _ := v.culvert.Replicas(ctx, install.MemberLinksPage)
	links := map[string][]memberLink{}
	if i := slices.IndexFunc(replicas, func(r *install.Replica) bool { return len(r.MemberLinks) > 0 }); i >= 0 {
		for _, link := range replicas[i].MemberLinks {
			links[link.Member] = append(links[link.Member], memberLink{terminal.Line(link.Replica), printableCongestion(link.Congestion)})
		}
	}
	return links
}

// describeMember does not repeat a status that no server is there to keep true.
func describeMember(member *memberapi.MemberCluster, stale bool) memberRow {
	status := member.Status
	r := memberRow{
		Name: member.Name, Link: linkUnknown, Healthy: string(metav1.ConditionUnknown),
		KubernetesVersion: terminal.Line(status.KubernetesVersion), ClusterID: terminal.Line(status.ClusterID),
	}
	connected, healthy := meta.FindStatusCondition(status.Conditions, memberapi.Connected), meta.FindStatusCondition(status.Conditions, memberapi.APIServerHealthy)
	switch {
	case stale || connected == nil || healthy == nil:
	case connected.Status != metav1.ConditionTrue:
		r.Link, r.Reason = linkDown, terminal.Line(connected.Message)
	default:
		if r.Link, r.Agents, r.Healthy = linkUp, status.Agents, string(healthy.Status); healthy.Status != metav1.ConditionTrue {
			r.Reason = terminal.Line(healthy.Message)
		}
	}
	return r
}

func (p *statusPrinter) memberTable(rows []memberRow) error {
	table := tabwriter.NewWriter(p.Out, 0, 0, 3, ' ', 0)
	if !p.noHeaders {
		fmt.Fprintln(table, "MEMBER\tLINK\tAGENTS\tHEALTHY\tKUBERNETES\tREASON")
	}
	for _, r := range rows {
		if p.format != "wide" {
			r.Reason = terminal.Shorten(r.Reason, shortReason)
		}
		fmt.Fprintf(table, "%s\t%s\t%d\t%s\t%s\t%s\n", r.Name, r.Link, r.Agents, r.Healthy, cmp.Or(r.KubernetesVersion, emptyCell), cmp.Or(r.Reason, emptyCell))
	}
	return table.Flush()
}
