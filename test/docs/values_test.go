package docs_test

import (
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
)

// writeValues takes each value's meaning from its comments in values.yaml.
func writeValues(t *testing.T, p *page) {
	files, err := fs.Glob(os.DirFS(root), "charts/*/values.yaml")
	check(t, err)
	p.paragraph("# Chart values")
	for _, file := range files {
		var document yaml.Node
		check(t, yaml.Unmarshal([]byte(read(t, file)), &document))
		p.paragraph("## " + path.Dir(file))
		p.paragraph(prose(document.HeadComment))
		p.table([]string{"Value", "Default", "Meaning"}, valueRows(t, "", document.Content[0]))
	}
}

func valueRows(t *testing.T, prefix string, mapping *yaml.Node) (rows [][]string) {
	for pair := range slices.Chunk(mapping.Content, 2) {
		key, value := pair[0], pair[1]
		name, meaning := prefix+key.Value, prose(key.HeadComment, key.LineComment, value.LineComment)
		if value.Kind == yaml.MappingNode && slices.ContainsFunc(value.Content, commented) {
			if meaning != "" {
				rows = append(rows, []string{"**" + code(name) + "**", "", meaning})
			}
			rows = append(rows, valueRows(t, name+".", value)...)
			continue
		}
		value.Style, value.LineComment = value.Style|yaml.FlowStyle, ""
		standard, err := yaml.Marshal(value)
		check(t, err)
		rows = append(rows, []string{code(name), code(strings.TrimSpace(string(standard))), meaning})
	}
	return rows
}

func commented(node *yaml.Node) bool {
	return node.HeadComment+node.LineComment != "" || slices.ContainsFunc(node.Content, commented)
}

func prose(comments ...string) string {
	words := strings.Fields(strings.Join(comments, " "))
	return strings.Join(slices.DeleteFunc(words, func(word string) bool { return word == "#" }), " ")
}
