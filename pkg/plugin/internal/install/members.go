package install

// TakesMembers reports whether member clusters may join and link.
func (i *Installation) TakesMembers() bool { return i.Flags.Bool("members", false) }
