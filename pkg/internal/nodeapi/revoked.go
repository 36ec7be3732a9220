package nodeapi

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"unicode"

	"k8s.io/apimachinery/pkg/util/validation"
)

// RevokedKey holds the names, in the ConfigMap that lists the revoked nodes.
const RevokedKey = "nodes"

// ParseName reads a node's name in any case, or as "kubectl get -o name" prints it.
func ParseName(text string) (string, error) {
	name := strings.TrimPrefix(strings.ToLower(text), "node/")
	if len(validation.IsDNS1123Subdomain(name)) > 0 {
		return "", fmt.Errorf("%.100q is not a node's name", text)
	}
	return name, nil
}

// ParseRevoked reads that ConfigMap's data, which is nil if there is none. With an
// error it still returns the names that it could read, but others may have been meant.
func ParseRevoked(data map[string]string) (names []string, problem error) {
	text, ok := data[RevokedKey]
	if !ok {
		return nil, errors.New("it is missing, or lacks the key " + RevokedKey)
	}
	// Whoever edits it by hand may write a list of YAML or JSON.
	for entry := range strings.FieldsFuncSeq(text, func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune(",;[]{}\"'\ufeff", r) }) {
		if name, err := ParseName(entry); err == nil {
			names = append(names, name)
		} else if entry != "-" {
			problem = cmp.Or(problem, err)
		}
	}
	return names, problem
}
