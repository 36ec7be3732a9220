package lab

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// User gives a plain process the rights that it would have in its container.
type User struct {
	ID           int      // also of its group
	Capabilities []string // as a pod names them; only root has any
}

// NonRoot is the user of distroless images, and of the charts' agents.
func NonRoot() User { return User{ID: 65532} }

// ChartUser returns the user of a DaemonSet that ApplyChart made.
func (l *Lab) ChartUser(ctx context.Context, daemonSet string) (User, error) {
	set, err := l.Client.AppsV1().DaemonSets(Namespace).Get(ctx, daemonSet, metav1.GetOptions{})
	if err != nil {
		return User{}, err
	}
	rights := set.Spec.Template.Spec.Containers[0].SecurityContext
	user := User{ID: int(*rights.RunAsUser)}
	for _, capability := range rights.Capabilities.Add {
		user.Capabilities = append(user.Capabilities, string(capability))
	}
	return user, nil
}

// Command returns a command line that becomes the program, run as the user. The
// program may lie in a folder that the user cannot enter.
func (u User) Command(program string, args ...string) []string {
	capabilities := strings.ToLower(strings.Join(append([]string{"-all"}, u.Capabilities...), ",+"))
	return append([]string{
		"setpriv", fmt.Sprint("--reuid=", u.ID), fmt.Sprint("--regid=", u.ID), "--clear-groups", "--no-new-privs",
		"--inh-caps=-all", "--bounding-set=" + capabilities, "--pdeathsig=keep", program,
	}, args...)
}

// Own gives the user a folder and all that is in it.
func (u User) Own(dir string) error {
	return filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		return os.Lchown(path, u.ID, u.ID)
	})
}
