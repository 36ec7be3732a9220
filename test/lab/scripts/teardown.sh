#!/bin/sh
# teardown.sh FOLDER PREFIX HOST SPARE: removes a lab's host, or the whole lab
# if HOST is "*". It ends every process in the host's network namespace but the
# one with PID SPARE, copes with any half-made state, and is safe to repeat.
set -u
folder=$1 prefix=$2 host=$3 spare=$4
status=0

# retry COMMAND...: for up to 20 s, since a killed process takes a moment to leave.
retry() {
	for _ in $(seq 200); do
		"$@" 2>/dev/null && return
		sleep 0.1
	done
	echo "could not finish: $*" >&2
	status=1
}

end_processes() {
	pids=$(ip netns pids "$1" | grep -vx "$spare") || return 0
	# shellcheck disable=SC2086 # one argument for each PID
	kill -KILL $pids
	return 1
}

remove_cgroup() { [ ! -d "$1" ] || find "$1" -depth -type d -exec rmdir {} +; }

[ "$host" != "*" ] || rm -f "$folder/ready" # so that nobody attaches now
for path in /run/netns/"$prefix".$host; do
	end_processes "${path##*/}" 2>/dev/null
done
for path in /run/netns/"$prefix".$host; do
	[ -e "$path" ] || continue
	retry end_processes "${path##*/}"
	retry ip netns delete "${path##*/}"
done
for list in "$folder"/hosts/$host/cgroups; do
	[ -e "$list" ] || continue
	while read -r group; do retry remove_cgroup "$group"; done <"$list"
done
[ $status = 0 ] || exit $status # keep the records for the next try

if [ "$host" != "*" ]; then
	rm -rf "${folder:?}/hosts/$host"
	exit
fi
cat "$folder"/hosts/*/borrowed 2>/dev/null | while read -r controller; do
	echo "-$controller" >/sys/fs/cgroup/cgroup.subtree_control
done
rm -rf "$folder"
