package daemon

import (
	"math"
	"os"
	"path"
	"runtime/debug"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"culvert.dev/culvert/pkg/internal/link"
	"culvert.dev/culvert/pkg/internal/socket"
)

const (
	// programSize is what an idle program has resident, with room for its garbage.
	programSize = 28 << 20
	leastBudget = 4 << 20
	// agentBudget is what the chart's limit leaves an agent, whose heap holds little but streams.
	agentBudget = 64<<20 - programSize
)

// CollectEarly keeps garbage to a quarter of what is live, unless GOGC is set. Go
// would let it grow as large, which in a small process takes the budget's room.
func CollectEarly() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(25)
	}
}

// Memory derives a program's budget for streams from its memory limit.
type Memory struct {
	// Assumed is the limit where neither a cgroup nor GOMEMLIMIT gives one.
	Assumed int
	// ReceiveBuffer is what the sockets of its streams start with.
	ReceiveBuffer socket.ReceiveBuffer

	spare Size
}

// AddFlag adds --buffer-budget.
func (m *Memory) AddFlag(flags *pflag.FlagSet) {
	flags.Var(&m.spare, "buffer-budget", "memory that streams share to go faster than their least (default: derived from the memory limit)")
}

// Plan returns the budget for up to maxStreams streams.
func (m *Memory) Plan(maxStreams int) link.Plan {
	return m.planWithin(m.limit(os.ReadFile, debug.SetMemoryLimit(-1)), maxStreams)
}

// planWithin leaves about half of a large limit to all else.
func (m *Memory) planWithin(limit, maxStreams int) link.Plan {
	total := max(leastBudget, min(max(limit/2, agentBudget), limit-programSize))
	plan := link.Divide(total, maxStreams, m.ReceiveBuffer)
	if m.spare > 0 {
		plan.Spare = int(m.spare)
	}
	return plan
}

// limit takes GOMEMLIMIT for three quarters of the limit, as the charts set it.
func (m *Memory) limit(read func(string) ([]byte, error), goLimit int64) int {
	limit := cgroupLimit(read)
	if goLimit < noLimit {
		limit = min(limit, goLimit/3*4)
	}
	if limit >= noLimit {
		return m.Assumed
	}
	return int(min(limit, math.MaxInt))
}

// noLimit is below what cgroup v1 and Go show when there is none.
const noLimit int64 = 1 << 60

// cgroupLimit returns the memory limit of the process's own cgroup. Those above
// it are shared with others, so they say nothing of what this process may use.
func cgroupLimit(read func(string) ([]byte, error)) int64 {
	memberships, _ := read("/proc/self/cgroup") // Without it there is no limit to find.
	for line := range strings.Lines(string(memberships)) {
		var root, file, group string
		switch fields := strings.SplitN(strings.TrimSpace(line), ":", 3); {
		case len(fields) < 3:
			continue
		case fields[1] == "":
			root, file, group = "/sys/fs/cgroup", "memory.max", fields[2]
		case fields[1] == "memory":
			root, file, group = "/sys/fs/cgroup/memory", "memory.limit_in_bytes", fields[2]
		default:
			continue
		}
		text, err := read(path.Join(root, group, file))
		if err != nil { // A container may see its own cgroup at the root.
			text, _ = read(path.Join(root, file))
		}
		if limit, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64); err == nil {
			return limit
		}
	}
	return noLimit
}
