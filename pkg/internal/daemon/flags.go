package daemon

import (
	"fmt"
	"net/netip"
	"strings"
	"unicode"

	"k8s.io/apimachinery/pkg/util/validation"
)

// List is a flag that holds values separated by commas or white space. It may
// be repeated, and an empty text adds nothing.
type List[T any] struct {
	Values []T
	kind   string
	parse  func(string) (T, error)
	texts  []string
}

// NewList returns an empty list whose entries parse reads. Help shows kind.
func NewList[T any](kind string, parse func(string) (T, error)) *List[T] {
	return &List[T]{kind: kind, parse: parse}
}

// Set implements pflag.Value.
func (l *List[T]) Set(text string) error {
	for entry := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		value, err := l.parse(entry)
		if err != nil {
			return err
		}
		l.Values, l.texts = append(l.Values, value), append(l.texts, entry)
	}
	return nil
}

func (l *List[T]) String() string { return strings.Join(l.texts, ",") }

// Type implements pflag.Value.
func (l *List[T]) Type() string { return l.kind }

// NewAddresses returns a flag for IP addresses.
func NewAddresses() *List[netip.Addr] {
	return NewList("IPs", func(text string) (netip.Addr, error) {
		address, err := netip.ParseAddr(text)
		if err != nil {
			return netip.Addr{}, fmt.Errorf("%q is not an IP address", text)
		}
		return address.Unmap(), nil
	})
}

// CheckName returns an error that names the flag unless value can name a
// Kubernetes object.
func CheckName(flag, value string) error {
	if value == "" {
		return fmt.Errorf("--%s is required", flag)
	}
	if len(validation.IsDNS1123Subdomain(value)) > 0 {
		return fmt.Errorf("--%s: %q is not a Kubernetes name: use lower-case letters, digits, '-' and '.'", flag, value)
	}
	return nil
}

// CheckPositive returns an error that names the flag unless value is above zero.
func CheckPositive[T ~int | ~int64 | ~uint16](flag string, value T) error {
	if value <= 0 {
		return fmt.Errorf("--%s: %v is too small: it must be above zero", flag, value)
	}
	return nil
}
