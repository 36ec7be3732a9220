package daemon

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/pprof"
	"time"

	"culvert.dev/culvert/pkg/internal/inbound"
)

const maxStatusConnections, maxStatusConnectionsPerSource = 1024, 64

// StatusRoutes serves /healthz, /metrics, and /readyz, whose body is the error
// that ready returns.
func StatusRoutes(metrics http.Handler, ready func() error, profiling bool) *http.ServeMux {
	routes := http.NewServeMux()
	routes.Handle("GET /healthz", verdict(func() error { return nil }))
	routes.Handle("GET /readyz", verdict(ready))
	routes.Handle("GET /metrics", metrics)
	if profiling {
		routes.HandleFunc("/debug/pprof/", pprof.Index)
		routes.HandleFunc("/debug/pprof/profile", pprof.Profile)
		routes.HandleFunc("/debug/pprof/trace", pprof.Trace)
	}
	return routes
}

func verdict(check func() error) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if err := check(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		_, _ = io.WriteString(w, "ok\n")
	}
}

// ServeStatus serves routes until ctx ends, and closes the listener.
func ServeStatus(ctx context.Context, listener net.Listener, routes http.Handler) error {
	server := &http.Server{
		Handler:        routes,
		ReadTimeout:    10 * time.Second,
		WriteTimeout:   30 * time.Second,
		IdleTimeout:    90 * time.Second,
		MaxHeaderBytes: 16 << 10,
		ErrorLog:       log.New(io.Discard, "", 0),
	}
	// A request that has begun is answered: the next may go to a new process, on the same socket.
	defer func() {
		finishing, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		if server.Shutdown(finishing) != nil {
			_ = server.Close()
		}
	}()
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	if err := server.Serve(inbound.Limited(listener, maxStatusConnections, maxStatusConnectionsPerSource)); !errors.Is(err, net.ErrClosed) {
		return fmt.Errorf("serving health and metrics: %w", err)
	}
	return nil
}
