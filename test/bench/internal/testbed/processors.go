package testbed

import (
	"fmt"
	"os"
)

// Processors is the time that the machine's processors have spent, in ticks.
type Processors struct{ busy, idle int64 }

// ReadProcessors returns the time until now, or zero if the kernel does not tell.
func ReadProcessors() Processors {
	stat, _ := os.ReadFile("/proc/stat")
	var user, nice, system, idle, disk, irq, softIRQ, stolen int64
	_, _ = fmt.Sscanf(string(stat), "cpu %d %d %d %d %d %d %d %d", &user, &nice, &system, &idle, &disk, &irq, &softIRQ, &stolen)
	return Processors{busy: user + nice + system + irq + softIRQ + stolen, idle: idle + disk}
}

// BusySince returns a percentage.
func (p Processors) BusySince(before Processors) float64 {
	busy := float64(p.busy - before.busy)
	return 100 * busy / (busy + float64(p.idle-before.idle))
}
