package kube

import "testing"

func TestAPIServerURL(t *testing.T) {
	for text, want := range map[string]string{
		"10.0.0.1:6443":            "https://10.0.0.1:6443",
		"api.example.com":          "https://api.example.com",
		"fd00::1":                  "https://[fd00::1]:443",
		"https://[fd00::1]:6443":   "https://[fd00::1]:6443",
		"http://10.0.0.1":          "",
		"https://me:pw@10.0.0.1":   "",
		"https://10.0.0.1:notport": "",
		"HTTPS://10.0.0.1/\r\n":    "https://10.0.0.1/",
	} {
		if got, err := APIServerURL(text); (err == nil) != (want != "") || err == nil && got.String() != want {
			t.Errorf("%q: got %q, %v; want %q", text, got, err, want)
		}
	}
}
