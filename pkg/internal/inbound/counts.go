package inbound

import "sync"

// Counts holds how many places each key has taken. The zero value is ready.
type Counts[K comparable] struct {
	mu    sync.Mutex
	taken map[K]int
}

// Quota is the most places that a key may hold, and how many to take.
type Quota[K comparable] struct {
	Key        K
	Most, Take int
}

// Take takes places in every quota, until leave is first called. If one is
// full it takes none, and returns a nil leave with that quota's index.
func (c *Counts[K]) Take(quotas ...Quota[K]) (leave func(), full int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for i, q := range quotas {
		if c.taken[q.Key]+q.Take > q.Most {
			return nil, i
		}
	}
	if c.taken == nil {
		c.taken = map[K]int{}
	}
	for _, q := range quotas {
		c.taken[q.Key] += q.Take
	}
	return sync.OnceFunc(func() { c.leave(quotas) }), 0
}

func (c *Counts[K]) leave(quotas []Quota[K]) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, q := range quotas {
		if c.taken[q.Key] -= q.Take; c.taken[q.Key] == 0 {
			delete(c.taken, q.Key)
		}
	}
}
