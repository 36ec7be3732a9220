package main

import (
	"slices"
	"strings"
	"testing"
)

func TestLibrariesIncludeTheLoaderOnce(t *testing.T) {
	got, err := parseLibraries(`/usr/sbin/xtables-nft-multi:
	linux-vdso.so.1 (0x00007ffc5e5f2000)
	libc.so.6 => /lib/libc.so.6 (0x00007f1c1e21f000)
	/lib64/ld-linux-x86-64.so.2 (0x00007f1c1e4a1000)
/usr/lib/xtables/libxt_set.so:
	libc.so.6 => /lib/libc.so.6 (0x00007f0000000000)
`)
	if want := []string{"/lib/libc.so.6", "/lib64/ld-linux-x86-64.so.2"}; err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
}

func TestMissingLibraryIsNamed(t *testing.T) {
	if _, err := parseLibraries("\tlibmnl.so.0 => not found\n"); err == nil || !strings.Contains(err.Error(), "libmnl.so.0") {
		t.Errorf("got %v", err)
	}
}
