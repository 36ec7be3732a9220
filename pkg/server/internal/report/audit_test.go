package report

import (
	"bytes"
	"context"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
)

func TestTheAuditLogKeepsItsFormatAndCountsWhatItLoses(t *testing.T) {
	var out bytes.Buffer
	audit := NewAudit(&out, prometheus.NewRegistry())
	for range auditQueue + 3 {
		audit.add(Record{
			Time: time.Unix(0, 0).UTC(), Source: "10.0.0.1:5", Door: "name", Target: "a\n\"b", Node: "a", Port: 10250,
			Outcome: Tunnelled, BytesToNode: 1, BytesFromNode: 2, Seconds: 0.5,
		})
	}
	stopped, stop := context.WithCancel(t.Context())
	stop()
	audit.Run(stopped)

	const line = `{"time":"1970-01-01T00:00:00Z","source":"10.0.0.1:5","door":"name","target":"a\n\"b","node":"a","port":10250,` +
		`"outcome":"Tunnelled","aborted":false,"bytesToNode":1,"bytesFromNode":2,"seconds":0.5}` + "\n"
	if out.String() != strings.Repeat(line, auditQueue) {
		t.Errorf("wrote %d lines, starting %.200s", strings.Count(out.String(), "\n"), out.String())
	}
	if lost := testutil.ToFloat64(audit.lost); lost != 3 {
		t.Errorf("counted %v lost records, want 3", lost)
	}
}
