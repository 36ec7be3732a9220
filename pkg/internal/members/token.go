package members

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"crypto/x509"
	"encoding/hex"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// TokenType is the type of the Secrets that hold join tokens.
const TokenType corev1.SecretType = "culvert.dev/join-token"

const (
	tokenKey      = "token"
	expirationKey = "expiration"
	// unstatedLife is the life of a token whose Secret names no expiration.
	unstatedLife = 24 * time.Hour
	// minTokenLength leaves a token beyond guessing, if it is random.
	minTokenLength = 20
)

// TokenSecret names the Secret, in Culvert's namespace, with a member's join token.
func TokenSecret(member string) string { return "culvert-join-" + member }

// TokenAdvice says how to replace a member's token.
func TokenAdvice(member string) string {
	return `make a new token with "kubectl culvert cluster token ` + member + `" in the hub, and run the helm command that it prints in the member`
}

// NewToken returns a random token, and the Secret that gives it force until then.
func NewToken(member *MemberCluster, expires time.Time) (string, *corev1.Secret) {
	token := strings.ToLower(rand.Text())
	return token, &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{
			Name:            TokenSecret(member.Name),
			Labels:          map[string]string{"app.kubernetes.io/name": "culvert"},
			OwnerReferences: []metav1.OwnerReference{{APIVersion: Group + "/" + Version, Kind: Kind, Name: member.Name, UID: member.UID}},
		},
		Type: TokenType,
		Data: map[string][]byte{tokenKey: []byte(token), expirationKey: []byte(expires.UTC().Format(time.RFC3339))},
	}
}

// Token is a join token as the hub remembers it.
type Token struct {
	Expires time.Time
	// Fault says why the Secret admits nobody.
	Fault string

	sum [sha256.Size]byte
}

// ReadToken reads a Secret of TokenType.
func ReadToken(secret *corev1.Secret) Token {
	text := bytes.TrimSpace(secret.Data[tokenKey])
	token := Token{sum: sha256.Sum256(text), Expires: secret.CreationTimestamp.Add(unstatedLife)}
	if stated := bytes.TrimSpace(secret.Data[expirationKey]); len(stated) > 0 {
		var err error
		if token.Expires, err = time.Parse(time.RFC3339, string(stated)); err != nil {
			token.Fault = fmt.Sprintf("key %s of Secret %s is not a time such as 2030-01-31T12:00:00Z", expirationKey, secret.Name)
		}
	}
	if len(text) < minTokenLength {
		token.Fault = fmt.Sprintf("key %s of Secret %s has fewer than %d characters", tokenKey, secret.Name, minTokenLength)
	}
	return token
}

// Matches reports whether text is this token, expired or not.
func (t Token) Matches(text string) bool {
	sum := sha256.Sum256([]byte(text))
	return subtle.ConstantTimeCompare(sum[:], t.sum[:]) == 1 && t.Fault == ""
}

// CAHash is how a member that joins knows the hub's CA.
func CAHash(ca *x509.Certificate) string { return fmt.Sprintf("sha256:%x", sha256.Sum256(ca.Raw)) }

// ParseCAHash checks the form of a CAHash.
func ParseCAHash(text string) (string, error) {
	text = strings.ToLower(text)
	digits, ok := strings.CutPrefix(text, "sha256:")
	if sum, err := hex.DecodeString(digits); !ok || err != nil || len(sum) != sha256.Size {
		return "", fmt.Errorf("%.80q is not sha256: and 64 hexadecimal digits", text)
	}
	return text, nil
}
