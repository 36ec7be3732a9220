package check

import (
	"fmt"
	"regexp"

	"culvert.dev/culvert/pkg/internal/overview"
	"culvert.dev/culvert/pkg/internal/route"
	"culvert.dev/culvert/pkg/plugin/internal/terminal"
)

func (f *facts) judgeRules(v *verdict) string {
	if !f.culvert.Intercepts() {
		return "interception is off, so Culvert neither needs nor reads iptables rules"
	}
	var hosts []string
	for _, replica := range f.replicas {
		if replica.Err != nil {
			continue
		}
		hosts = append(hosts, replica.Node())
		if problem := replica.State.RulesProblem; problem != "" {
			v.failHost("RulesMissing", replica.Node(), "the interception rules are not in place: "+problem,
				"give the kernel ipset and iptables NAT, or turn the chart's intercept.enabled off and dial by name (docs/modes.md)")
		}
		for _, rival := range replica.State.Rivals {
			v.failHost("ForeignRule", replica.Node(), fmt.Sprintf("another tunnel's nat rule takes connections before Culvert can: -A %s", rival.Spec),
				"stop that tunnel, and as root on "+replica.Node()+": "+deletion(rival))
		}
	}
	if len(hosts) == 0 {
		v.warn("NotChecked", "", "no server answered, so the hosts' rules are not known", "see the replicas above")
	}
	return "Culvert's rules, and no other tunnel's, are in place on " + route.Enumerate(hosts)
}

var (
	iptablesProgram = regexp.MustCompile(`^ip6?tables(-nft|-legacy)?$`)
	// ruleWord is a word as "iptables -S" prints it: bare, or in double quotes.
	ruleWord = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|\S+`)
	escaped  = regexp.MustCompile(`\\(.)`)
)

// deletion returns the command that removes a rule.
func deletion(rule overview.Rule) string {
	words := []string{"iptables", "-t", "nat", "-D"}
	if iptablesProgram.MatchString(rule.Program) {
		words[0] = rule.Program
	}
	for _, word := range ruleWord.FindAllString(rule.Spec, -1) {
		if last := len(word) - 1; last > 0 && word[0] == '"' && word[last] == '"' {
			word = escaped.ReplaceAllString(word[1:last], "$1")
		}
		words = append(words, word)
	}
	return terminal.Command(words...)
}
