package router

import (
	"culvert.dev/culvert/pkg/internal/refusal"
	"culvert.dev/culvert/pkg/link"
)

// A link counts its own streams in the budget. These are for what a path holds besides.
const (
	// directPlaces is one for each socket.
	directPlaces = 2
	// unjoinedPlaces is for a door with buffers of its own, and no Join to keep its socket's queue short.
	unjoinedPlaces = 384 << 10 / link.PlaceSize
)

func (p *path) takePlaces(places int) error {
	vacate, err := p.router.options.Budget.Admit(places)
	if err != nil {
		return refusal.New(refusal.Limit, "", "the server's %v", err)
	}
	p.places = append(p.places, vacate)
	return nil
}
