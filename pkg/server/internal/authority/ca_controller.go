package authority

import (
	"context"
	"crypto/rand"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	applycorev1 "k8s.io/client-go/applyconfigurations/core/v1"
	"k8s.io/klog/v2"

	"culvert.dev/culvert/pkg/internal/pki"
	"culvert.dev/culvert/pkg/server/internal/mirror"
)

const (
	resync = time.Minute
	retry  = 2 * time.Second

	// userCAChangedKey in culvert-info is when the user's CA last changed. Their
	// Secret cannot hold the time, since Culvert never writes to it.
	userCAChangedKey = "ca-changed"
)

// caController decides from the CA Secret which CA signs and which are trusted. One
// goroutine runs it. When the Secret is unusable, the last good CA stays in use.
type caController struct {
	*Options
	metrics   *metrics
	setSigner func(*ca)
	report    func(error)

	signing *ca
}

// unusableError is a fault in the Secret, which trying again will not fix.
type unusableError struct{ error }

func (c *caController) run(ctx context.Context) {
	// The mirrors only trigger a reconcile, which reads from the apiserver itself:
	// a stale copy could publish a bundle that lacks the signing CA.
	wake := make(chan struct{}, 1)
	notify := func(string) {
		select {
		case wake <- struct{}{}:
		default:
		}
	}
	secrets := mirror.New(c.Client.CoreV1().Secrets(c.Namespace), mirror.Named(c.SecretName), func(s *corev1.Secret) *corev1.Secret { return s }, notify)
	infos := mirror.OfConfigMap(c.Client.CoreV1().ConfigMaps(c.Namespace), pki.InfoName, func() { notify("") })
	var mirrors sync.WaitGroup
	defer mirrors.Wait()
	mirrors.Go(func() { secrets.Run(ctx) })
	mirrors.Go(func() { infos.Run(ctx) })

	var lastLogged string
	for {
		pause, err := c.reconcile(ctx)
		if ctx.Err() != nil {
			return
		}
		switch {
		case err == nil:
			lastLogged = ""
			c.report(nil)
		case apierrors.IsConflict(err):
			pause = retry / 10
		default:
			if pause = wait.Jitter(retry, 0.5); errors.As(err, &unusableError{}) {
				pause = resync
			}
			c.report(err)
			if err.Error() != lastLogged {
				lastLogged = err.Error()
				klog.FromContext(ctx).Error(err, "The CA needs attention")
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-wake:
		case <-time.After(min(pause, resync)):
		}
	}
}

// reconcile takes one step and returns how long it is until the next.
func (c *caController) reconcile(ctx context.Context) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()

	secret, err := c.Client.CoreV1().Secrets(c.Namespace).Get(ctx, c.SecretName, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err) && c.OwnCA:
		return 0, unusableError{fmt.Errorf("waiting for your CA: create Secret %s of type %s", c.secretRef(), corev1.SecretTypeTLS)}
	case apierrors.IsNotFound(err):
		return 0, c.create(ctx)
	case err != nil:
		return 0, fmt.Errorf("read Secret %s: %w", c.secretRef(), err)
	}
	current, err := parseCA(secret.Data[corev1.TLSCertKey], secret.Data[corev1.TLSPrivateKeyKey])
	if err != nil {
		return 0, c.unusable(fmt.Errorf("%s and %s: %w", corev1.TLSCertKey, corev1.TLSPrivateKeyKey, err))
	}

	var published map[string]string
	if info, err := c.Client.CoreV1().ConfigMaps(c.Namespace).Get(ctx, pki.InfoName, metav1.GetOptions{}); err == nil {
		published = info.Data
	} else if !apierrors.IsNotFound(err) {
		return 0, fmt.Errorf("read ConfigMap %s: %w", pki.InfoName, err)
	}

	if c.OwnCA || !metav1.HasAnnotation(secret.ObjectMeta, formatAnnotation) || !current.madeByCulvert() {
		return c.followUserCA(ctx, current, published)
	}
	return c.rotate(ctx, secret, current, published)
}

func (c *caController) secretRef() string { return c.Namespace + "/" + c.SecretName }

func (c *caController) unusable(cause error) error {
	remedy := "restore it, or delete it to start over with a new CA"
	if c.OwnCA {
		remedy = "put a valid CA certificate and its key in it"
	}
	return unusableError{fmt.Errorf("cannot use Secret %s, and leaving it alone; %s: %w", c.secretRef(), remedy, cause)}
}

func (c *caController) create(ctx context.Context) error {
	fresh, err := newCA(time.Now(), c.Lifetime)
	if err != nil {
		return err
	}
	var content corev1.Secret
	rotation{current: fresh}.writeTo(&content)
	secret := applycorev1.Secret(c.SecretName, c.Namespace).WithType(corev1.SecretTypeTLS).
		WithLabels(labels()).WithAnnotations(content.Annotations).WithData(content.Data)

	// RBAC can confine an apply to one name, which it cannot do for a create. A field manager
	// that is used only once makes the apply conflict with any Secret that has appeared meanwhile.
	options := metav1.ApplyOptions{FieldManager: fieldManager + "-" + rand.Text()[:8]}
	if _, err := c.Client.CoreV1().Secrets(c.Namespace).Apply(ctx, secret, options); err != nil {
		return fmt.Errorf("create Secret %s: %w", c.secretRef(), err)
	}
	klog.FromContext(ctx).Info("Made a new CA", "secret", c.secretRef(), "ca", fresh.Subject.CommonName)
	return nil
}

// rotate publishes the state of Culvert's own CA, and moves it on if that is due.
func (c *caController) rotate(ctx context.Context, secret *corev1.Secret, current *ca, published map[string]string) (time.Duration, error) {
	now := time.Now()
	state, err := readRotation(secret, current)
	if err != nil {
		return 0, c.unusable(err)
	}
	if now.Before(current.NotBefore) {
		return 0, c.unusable(current.validAt(now))
	}
	if err := c.publish(ctx, current, state.roots(), time.Time{}, published); err != nil {
		return 0, err
	}
	if due := state.due(now, c.Lifetime); now.Before(due) {
		return due.Sub(now), nil
	}

	following, err := state.advance(time.Now(), c.Lifetime)
	if err != nil {
		return 0, err
	}
	following.writeTo(secret)
	if _, err := c.Client.CoreV1().Secrets(c.Namespace).Update(ctx, secret, metav1.UpdateOptions{FieldManager: fieldManager}); err != nil {
		return 0, fmt.Errorf("rotate the CA in Secret %s: %w", c.secretRef(), err)
	}
	if following.stage() != state.stage() {
		klog.FromContext(ctx).Info("CA rotation entered a new stage", "stage", following.stage(), "signing", following.current.Subject.CommonName)
	}
	return 0, nil
}

// followUserCA takes a user's CA through the stages of a rotation when it changes.
// The old key is then only in this process: a new leader signs with the new one at once.
func (c *caController) followUserCA(ctx context.Context, current *ca, published map[string]string) (time.Duration, error) {
	now := time.Now()
	if err := current.checkIssuing(now); err != nil {
		return 0, c.unusable(err)
	}
	var others []*x509.Certificate
	since, _ := time.Parse(time.RFC3339, published[userCAChangedKey])
	if info, err := pki.ParseInfo(published); err == nil {
		known := info.Trust.Roots()
		if since.IsZero() || !slices.ContainsFunc(known, current.Equal) {
			since = now.Truncate(time.Second)
		}
		others = slices.DeleteFunc(known, func(root *x509.Certificate) bool { return root.Equal(current.Certificate) || now.After(root.NotAfter) })
	}

	retired := since.Add(c.Lifetime/2 + retirementPeriod(c.Lifetime))
	if len(others) == 0 || !now.Before(retired) {
		return current.NotAfter.Sub(now), c.publish(ctx, current, current.chain[:1], time.Time{}, published)
	}
	signing, due := current, retired
	if old := c.signing; old != nil && slices.ContainsFunc(others, old.Equal) {
		if signsFrom := since.Add(introductionPeriod(since, old, c.Lifetime)); now.Before(signsFrom) {
			signing, due = old, signsFrom
		}
	}
	return due.Sub(now), c.publish(ctx, signing, append(others, current.Certificate), since, published)
}

// publish writes the trust bundle to culvert-info. It changes the signer first,
// since holders renew as soon as they read of a new issuer.
func (c *caController) publish(ctx context.Context, signing *ca, roots []*x509.Certificate, userCAChanged time.Time, published map[string]string) error {
	if c.signing == nil || !c.signing.Equal(signing.Certificate) {
		klog.FromContext(ctx).Info("Signing with a CA", "ca", signing.Subject.CommonName, "expires", stamp(signing.NotAfter))
	}
	c.signing = signing
	c.setSigner(signing)
	c.metrics.expiry.WithLabelValues().Set(float64(signing.NotAfter.Unix()))
	c.metrics.trusted.WithLabelValues().Set(float64(len(roots)))

	data := pki.NewTrust(roots, signing.Certificate, c.Lifetime).InfoData()
	if !userCAChanged.IsZero() {
		data[userCAChangedKey] = stamp(userCAChanged)
	}
	merged := map[string]string{}
	maps.Copy(merged, published)
	delete(merged, userCAChangedKey)
	maps.Copy(merged, data)
	if maps.Equal(merged, published) {
		return nil
	}
	info := applycorev1.ConfigMap(pki.InfoName, c.Namespace).WithLabels(labels()).WithData(data)
	if _, err := c.Client.CoreV1().ConfigMaps(c.Namespace).Apply(ctx, info, metav1.ApplyOptions{FieldManager: fieldManager, Force: true}); err != nil {
		return fmt.Errorf("publish the trust bundle in ConfigMap %s: %w", pki.InfoName, err)
	}
	return nil
}

func labels() map[string]string { return map[string]string{"app.kubernetes.io/name": "culvert"} }
