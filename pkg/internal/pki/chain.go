package pki

import (
	"crypto/x509"
	"encoding/base64"
)

// Chain is the certificates that a peer showed. As text, it is their DER in base64.
type Chain []*x509.Certificate

// MarshalText implements encoding.TextMarshaler.
func (c Chain) MarshalText() ([]byte, error) {
	var der []byte
	for _, certificate := range c {
		der = append(der, certificate.Raw...)
	}
	return base64.StdEncoding.AppendEncode(nil, der), nil
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (c *Chain) UnmarshalText(text []byte) error {
	der, err := base64.StdEncoding.AppendDecode(nil, text)
	if err == nil {
		*c, err = x509.ParseCertificates(der)
	}
	return err
}
