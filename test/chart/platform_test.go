package chart_test

import (
	"regexp"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"culvert.dev/culvert/test/testkit"
)

func TestAPlatformsSettingsReachThePods(t *testing.T) {
	const settings = "{podLabels: {team: edge}, podAnnotations: {example.com/a: b}, seLinuxOptions: {type: spc_t}}"
	r := render(t, "{server: "+settings+", agent: "+settings+"}")
	member := get[*appsv1.Deployment](t, renderMember(t, "--set", `podLabels.team=edge,podAnnotations.example\.com/a=b`), "culvert-member").Spec
	templates := []corev1.PodTemplateSpec{member.Template}
	for _, set := range all[*appsv1.DaemonSet](r) {
		templates = append(templates, set.Spec.Template)
		want(t, set.Name+"'s selector, which cannot change", len(set.Spec.Selector.MatchLabels), 2)
		want(t, set.Name+"'s SELinux type", set.Spec.Template.Spec.SecurityContext.SELinuxOptions.Type, "spc_t")
	}
	for _, pod := range templates {
		want(t, "labels", len(pod.Labels), 3)
		want(t, "label and annotation", pod.Labels["team"]+" "+pod.Annotations["example.com/a"], "edge b")
	}
}

func TestADeploymentsNewPodsStartBesideTheOld(t *testing.T) {
	spec := get[*appsv1.Deployment](t, render(t, deployment), "culvert-server").Spec
	want(t, "servers down at once", spec.Strategy.RollingUpdate.MaxUnavailable.String(), "0")
	pod := labels.Merge(spec.Template.Labels, labels.Set{"pod-template-hash": "1"})
	avoided := testkit.Must(metav1.LabelSelectorAsSelector(spec.Template.Spec.Affinity.PodAntiAffinity.RequiredDuringSchedulingIgnoredDuringExecution[0].LabelSelector))
	want(t, "it avoids its like", avoided.Matches(pod), false)
	want(t, "it avoids the previous release's", avoided.Matches(labels.Merge(spec.Selector.MatchLabels, labels.Set{"pod-template-hash": "0"})), true)
}

func TestLoadBalancerSettings(t *testing.T) {
	set := get[*corev1.Service](t, render(t, everything), "culvert-link").Spec
	want(t, "ranges", set.LoadBalancerSourceRanges, []string{"203.0.113.0/24"})
	want(t, "policy", set.ExternalTrafficPolicy, corev1.ServiceExternalTrafficPolicyLocal)
	// Kubernetes then chooses Cluster, which works although load balancers skip control-plane nodes.
	plain := get[*corev1.Service](t, render(t, "server: {service: {type: LoadBalancer}}"), "culvert-link").Spec
	want(t, "policy by default", plain.ExternalTrafficPolicy, "")
}

func TestEachDeploymentHasABudgetThatLetsANodeDrain(t *testing.T) {
	for name, r := range map[string]release{"culvert-server": render(t, deployment), "culvert-member": renderMember(t)} {
		budget := get[*policyv1.PodDisruptionBudget](t, r, name).Spec
		want(t, name+"'s pods", budget.Selector, get[*appsv1.Deployment](t, r, name).Spec.Selector)
		want(t, name+"'s allowance", budget.MaxUnavailable.String(), "1")
		want(t, name+"'s unready pods", budget.UnhealthyPodEvictionPolicy, new(policyv1.AlwaysAllow))
	}
	want(t, "budgets of DaemonSets", len(all[*policyv1.PodDisruptionBudget](render(t, ""))), 0)
}

func TestAQuotaNamesOnlyTheSystemClassesInUse(t *testing.T) {
	classes := func(r release) (names []string) {
		for _, quota := range all[*corev1.ResourceQuota](r) {
			names = append(names, quota.Spec.ScopeSelector.MatchExpressions[0].Values...)
		}
		return names
	}
	want(t, "one", classes(render(t, "server: {priorityClassName: mine}")), []string{"system-node-critical"})
	want(t, "none", classes(render(t, "{server: {priorityClassName: mine}, agent: {priorityClassName: ''}}")), nil)
	want(t, "a member by default", classes(renderMember(t)), nil)
	want(t, "a member", classes(renderMember(t, "--set", "priorityClassName=system-cluster-critical")), []string{"system-cluster-critical"})
}

func TestRavensValuesLeaveItsPortsAlone(t *testing.T) {
	out, err := template(t, string(read(t, root+"/config/raven/values.yaml")))
	testkit.Check(t, err)
	want(t, "Raven's ports", regexp.MustCompile(`\b1026[2-6]\b`).FindAllString(string(out), -1), nil)
}
