package metrics

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"github.com/prometheus/procfs"
)

// These are the metrics that Prometheus's library gives every Go program, and that dashboards expect.

func (p Page) addRuntime() {
	p.begin("go_info", "gauge", "The release of Go that built the program.")
	p.sample(labelled("go_info", "version", runtime.Version()), 1)

	threads, _ := runtime.ThreadCreateProfile(nil)
	settings := []metrics.Sample{{Name: "/gc/gogc:percent"}, {Name: "/gc/gomemlimit:bytes"}}
	metrics.Read(settings)
	p.Gauge("go_goroutines", "Goroutines that exist.", float64(runtime.NumGoroutine()))
	p.Gauge("go_threads", "Threads that were created.", float64(threads))
	p.Gauge("go_sched_gomaxprocs_threads", "GOMAXPROCS in force.", float64(runtime.GOMAXPROCS(0)))
	p.Gauge("go_gc_gogc_percent", "GOGC in force.", float64(settings[0].Value.Uint64()))
	p.Gauge("go_gc_gomemlimit_bytes", "GOMEMLIMIT in force.", float64(settings[1].Value.Uint64()))

	const pauses = "go_gc_duration_seconds"
	collections := debug.GCStats{PauseQuantiles: make([]time.Duration, 5)}
	debug.ReadGCStats(&collections)
	p.begin(pauses, "summary", "Pauses for garbage collection.")
	for quarter, pause := range collections.PauseQuantiles {
		p.sample(labelled(pauses, "quantile", fmt.Sprint(float64(quarter)/4)), pause.Seconds())
	}
	p.sample(pauses+"_sum", collections.PauseTotal.Seconds())
	p.sample(pauses+"_count", float64(collections.NumGC))
}

func (p Page) addMemory() {
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	add := func(as func(name, help string, value float64), name, field string, value uint64) {
		as("go_memstats_"+name, field+" in Go's runtime.MemStats.", float64(value))
	}
	add(p.Counter, "alloc_bytes_total", "TotalAlloc", m.TotalAlloc)
	add(p.Counter, "frees_total", "Frees", m.Frees)
	add(p.Counter, "mallocs_total", "Mallocs", m.Mallocs)
	add(p.Gauge, "alloc_bytes", "Alloc", m.Alloc)
	add(p.Gauge, "buck_hash_sys_bytes", "BuckHashSys", m.BuckHashSys)
	add(p.Gauge, "gc_sys_bytes", "GCSys", m.GCSys)
	add(p.Gauge, "heap_alloc_bytes", "HeapAlloc", m.HeapAlloc)
	add(p.Gauge, "heap_idle_bytes", "HeapIdle", m.HeapIdle)
	add(p.Gauge, "heap_inuse_bytes", "HeapInuse", m.HeapInuse)
	add(p.Gauge, "heap_objects", "HeapObjects", m.HeapObjects)
	add(p.Gauge, "heap_released_bytes", "HeapReleased", m.HeapReleased)
	add(p.Gauge, "heap_sys_bytes", "HeapSys", m.HeapSys)
	add(p.Gauge, "mcache_inuse_bytes", "MCacheInuse", m.MCacheInuse)
	add(p.Gauge, "mcache_sys_bytes", "MCacheSys", m.MCacheSys)
	add(p.Gauge, "mspan_inuse_bytes", "MSpanInuse", m.MSpanInuse)
	add(p.Gauge, "mspan_sys_bytes", "MSpanSys", m.MSpanSys)
	add(p.Gauge, "next_gc_bytes", "NextGC", m.NextGC)
	add(p.Gauge, "other_sys_bytes", "OtherSys", m.OtherSys)
	add(p.Gauge, "stack_inuse_bytes", "StackInuse", m.StackInuse)
	add(p.Gauge, "stack_sys_bytes", "StackSys", m.StackSys)
	add(p.Gauge, "sys_bytes", "Sys", m.Sys)
	p.Gauge("go_memstats_last_gc_time_seconds", "When garbage was last collected, since 1970.", float64(m.LastGC)/1e9)
}

// addProcess leaves out what /proc does not tell.
func (p Page) addProcess() {
	self, err := procfs.Self()
	if err != nil {
		return
	}
	if stat, err := self.Stat(); err == nil {
		p.Counter("process_cpu_seconds_total", "User and system CPU time.", stat.CPUTime())
		p.Gauge("process_resident_memory_bytes", "Resident memory.", float64(stat.ResidentMemory()))
		p.Gauge("process_virtual_memory_bytes", "Virtual memory.", float64(stat.VirtualMemory()))
		if started, err := stat.StartTime(); err == nil {
			p.Gauge("process_start_time_seconds", "When the process started, since 1970.", started)
		}
	}
	if open, err := self.FileDescriptorsLen(); err == nil {
		p.Gauge("process_open_fds", "Open file descriptors.", float64(open))
	}
	if limits, err := self.Limits(); err == nil {
		p.Gauge("process_max_fds", "The limit on open file descriptors.", float64(limits.OpenFiles))
		p.Gauge("process_virtual_memory_max_bytes", "The limit on virtual memory.", float64(limits.AddressSpace))
	}
	if network, err := self.Netstat(); err == nil && network.InOctets != nil && network.OutOctets != nil {
		p.Counter("process_network_receive_bytes_total", "Bytes received in the process's network namespace.", *network.InOctets)
		p.Counter("process_network_transmit_bytes_total", "Bytes sent in the process's network namespace.", *network.OutOctets)
	}
}
