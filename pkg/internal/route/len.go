package route

// Len counts the nodes.
func (t *Table) Len() int { return len(t.nodes) }
