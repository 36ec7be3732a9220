// Package transport gets a link's bytes from an agent to the server: over TCP,
// through an HTTP proxy, or inside a WebSocket, which the apiserver may carry.
//
// It authenticates neither end; the link's mutual TLS runs on top of what it
// returns. Credentials never appear in its errors.
package transport

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
)

const (
	schemeWS  = "ws"
	schemeWSS = "wss"
)

// Address is one way to reach a server. It is comparable.
type Address struct {
	// Scheme is "ws", "wss", or empty for the link directly on TCP.
	Scheme string `json:"scheme,omitempty"`
	// Host is a lower-case name, or an IP address without brackets.
	Host string `json:"host"`
	Port uint16 `json:"port"`
	// Path is a WebSocket's escaped path and query.
	Path string `json:"path,omitempty"`
	// APIServer marks a WebSocket that the apiserver carries. No parsed text sets
	// it, since it makes a Dialer show its credentials.
	APIServer bool `json:"apiServer,omitempty"`
}

// ParseAddress parses HOST, HOST:PORT, an IPv6 address with or without brackets,
// or a ws:// or wss:// URL. A URL's port defaults to that of its scheme.
func ParseAddress(s string, defaultPort uint16) (Address, error) {
	s = strings.TrimSpace(s)
	if strings.Contains(s, "@") {
		return Address{}, errors.New("a server address must not hold credentials or an @")
	}
	address, err := parseAddress(s, defaultPort)
	if err != nil {
		return Address{}, fmt.Errorf("server address %q: %w; write HOST, HOST:PORT or wss://HOST/PATH", s, err)
	}
	return address, nil
}

func parseAddress(s string, defaultPort uint16) (a Address, err error) {
	a.Port = defaultPort
	if strings.Contains(s, "://") {
		u, err := url.Parse(s)
		if err != nil {
			return a, errors.Unwrap(err)
		}
		switch u.Scheme {
		case schemeWS:
			a.Port = 80
		case schemeWSS:
			a.Port = 443
		default:
			return a, fmt.Errorf("scheme %q is neither ws nor wss", u.Scheme)
		}
		a.Scheme, a.Path, s = u.Scheme, u.RequestURI(), u.Host
	}
	host, digits, err := net.SplitHostPort(s)
	if err == nil {
		port, err := strconv.ParseUint(digits, 10, 16)
		if err != nil {
			return a, fmt.Errorf("port %q is not a number from 1 to 65535", digits)
		}
		a.Port = uint16(port)
	} else if host = s; strings.HasPrefix(s, "[") && strings.HasSuffix(s, "]") {
		host = s[1 : len(s)-1]
	}
	if a.Port == 0 {
		return a, errors.New("it needs a port from 1 to 65535")
	}
	a.Host, err = parseHost(host)
	return a, err
}

func parseHost(host string) (string, error) {
	if ip, err := netip.ParseAddr(host); err == nil && (ip.Zone() == "" || validName(strings.ToLower(ip.Zone()))) {
		return ip.Unmap().String(), nil
	}
	if name := strings.ToLower(host); validName(name) {
		return name, nil
	}
	return "", fmt.Errorf("host %q is neither a name nor an IP address", host)
}

func validName(name string) bool {
	return name != "" && len(name) <= 253 && strings.Trim(name, "abcdefghijklmnopqrstuvwxyz0123456789-._") == ""
}

// String returns what ParseAddress returned in a form that it accepts.
func (a Address) String() string {
	switch {
	case a.APIServer:
		return "the apiserver at " + a.HostPort()
	case a.Scheme == "":
		return a.HostPort()
	}
	return a.url()
}

func (a Address) url() string {
	return (&url.URL{Scheme: a.Scheme, Host: a.HostPort()}).String() + a.Path
}

// ServerName returns the name by which a front end may route the link's own TLS, or "".
func (a Address) ServerName() string {
	if _, err := netip.ParseAddr(a.Host); err == nil || a.Scheme != "" {
		return ""
	}
	return a.Host
}

// HostPort returns the host and port in the form of net.Dial.
func (a Address) HostPort() string { return net.JoinHostPort(a.Host, strconv.Itoa(int(a.Port))) }
