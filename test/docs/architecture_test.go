package docs_test

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"strings"
	"testing"

	"culvert.dev/culvert/test/testkit"
)

func TestTheArchitecturePageShowsEveryPackage(t *testing.T) {
	repository := os.DirFS("../..")
	page := string(testkit.Must(fs.ReadFile(repository, "docs/architecture.md")))
	missing := map[string]bool{}
	testkit.Check(t, fs.WalkDir(repository, "pkg", func(file string, _ fs.DirEntry, err error) error {
		if parent, name, internal := strings.Cut(path.Dir(file), "/internal/"); internal && strings.HasSuffix(file, ".go") {
			_, table, _ := strings.Cut(page, "| In `"+parent+"/internal` |")
			if table, _, _ = strings.Cut(table, "\n\n"); !strings.Contains(table, "`"+name+"`") {
				missing[path.Dir(file)] = true
			}
		}
		return err
	}))
	if len(missing) > 0 {
		t.Errorf("docs/architecture.md lacks %v", missing)
	}
}

func TestTheArchitecturePageNamesCodeThatIsThere(t *testing.T) {
	repository := os.DirFS("../..")
	page := string(testkit.Must(fs.ReadFile(repository, "docs/architecture.md")))
	named := regexp.MustCompile("\\[`(?:(\\w+)\\.)?(\\w+)`\\]\\(\\.\\./(\\S+?\\.go)\\)").FindAllStringSubmatch(page, -1)
	if len(named) == 0 {
		t.Error("the page names no code")
	}
	for _, match := range named {
		receiver, name, file := match[1], match[2], match[3]
		declaration := `(?m)^(func|type) ` + name + `\b`
		if receiver != "" {
			declaration = `(?m)^func \(\w+ \*?` + receiver + `(\[\w+\])?\) ` + name + `\(`
		}
		if !regexp.MustCompile(declaration).Match(testkit.Must(fs.ReadFile(repository, file))) {
			t.Errorf("%s does not declare %s", file, match[0])
		}
	}
}
