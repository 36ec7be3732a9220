package main

import (
	"archive/tar"
	"archive/zip"
	"compress/gzip"
	"errors"
	"io"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"time"
)

// fileTime stands in for every file's own, so that a rebuild gives the same checksums.
func fileTime() time.Time { return time.Date(2020, time.January, 1, 0, 0, 0, 0, time.UTC) }

// A member is a local file that goes into an archive.
type member struct {
	source string
	mode   fs.FileMode
}

// writeArchive writes a .zip or a .tar.gz with the members under the given names.
func writeArchive(path string, members map[string]member) (err error) {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }()

	var archive archiver = zipArchiver{zip.NewWriter(file)}
	if !strings.HasSuffix(path, ".zip") {
		compressor := gzip.NewWriter(file)
		archive = tarArchiver{tar.NewWriter(compressor), compressor}
	}
	for _, name := range slices.Sorted(maps.Keys(members)) {
		content, err := os.ReadFile(members[name].source)
		if err != nil {
			return err
		}
		body, err := archive.begin(name, members[name].mode, len(content))
		if err != nil {
			return err
		}
		if _, err := body.Write(content); err != nil {
			return err
		}
	}
	return archive.Close()
}

type archiver interface {
	begin(name string, mode fs.FileMode, size int) (io.Writer, error)
	io.Closer
}

type zipArchiver struct{ *zip.Writer }

func (z zipArchiver) begin(name string, mode fs.FileMode, _ int) (io.Writer, error) {
	header := &zip.FileHeader{Name: name, Method: zip.Deflate, Modified: fileTime()}
	header.SetMode(mode)
	return z.CreateHeader(header)
}

type tarArchiver struct {
	files      *tar.Writer
	compressor *gzip.Writer
}

func (t tarArchiver) begin(name string, mode fs.FileMode, size int) (io.Writer, error) {
	return t.files, t.files.WriteHeader(&tar.Header{Name: name, Mode: int64(mode), Size: int64(size), ModTime: fileTime()})
}

func (t tarArchiver) Close() error { return errors.Join(t.files.Close(), t.compressor.Close()) }
