#!/bin/sh
# boot.sh NAME FOLDER NAMESPACE: becomes a node's machine, with its own mount,
# PID, UTS, IPC and cgroup namespaces. Ending its PID 1 ends all that runs on it.
set -eu
name=$1 folder=$2 namespace=$3

# Prints "CONTROLLERS PATH" for each cgroup v1 hierarchy.
hierarchies() { awk -F: '$2 != "" { print $2, $3 }' /proc/self/cgroup; }
unified() { [ "$(stat -fc %T /sys/fs/cgroup)" = cgroup2fs ]; }

# Teardown removes what "cgroups" lists; daemons join what "leaves" lists.
make_cgroups() {
	if unified; then
		# A cgroup that holds processes cannot hand controllers down, so the caller's own will not do.
		for controller in cpu cpuset memory pids; do
			grep -qw $controller /sys/fs/cgroup/cgroup.subtree_control && continue
			echo $controller >>"$folder/borrowed"
			echo +$controller >/sys/fs/cgroup/cgroup.subtree_control
		done
		group=/sys/fs/cgroup/$namespace
		echo "$group" >>"$folder/cgroups"
		echo "$group/init" >>"$folder/leaves"
		mkdir -p "$group/init"
		echo $$ >"$group/cgroup.procs"
		return
	fi
	hierarchies | while read -r controllers path; do
		parent=/sys/fs/cgroup/${controllers#name=}$path
		[ -d "$parent" ] || parent=/sys/fs/cgroup/${controllers#name=} # a container sees only its own subtree
		group=$parent/$namespace
		echo "$group" | tee -a "$folder/cgroups" >>"$folder/leaves"
		mkdir -p "$group"
		if [ "$controllers" = cpuset ]; then
			cat "$parent/cpuset.cpus" >"$group/cpuset.cpus"
			cat "$parent/cpuset.mems" >"$group/cpuset.mems"
		fi
		echo $$ >"$group/cgroup.procs"
	done
}

mount_cgroups() {
	if unified; then
		mount -t sysfs sysfs /sys
		mount -t cgroup2 cgroup2 /sys/fs/cgroup
		return
	fi
	mount -t sysfs sysfs /sys
	mount -t tmpfs tmpfs /sys/fs/cgroup
	hierarchies | while read -r controllers _; do
		point=/sys/fs/cgroup/${controllers#name=}
		mkdir "$point"
		case $controllers in
		name=*) mount -t cgroup -o "none,$controllers" cgroup "$point" ;;
		*) mount -t cgroup -o "$controllers" cgroup "$point" ;;
		esac
		case $controllers in
		*,*) for each in $(echo "$controllers" | tr , ' '); do ln -s "$controllers" "/sys/fs/cgroup/$each"; done ;;
		esac
	done
}

if [ $$ != 1 ]; then
	make_cgroups
	exec unshare --mount --pid --uts --ipc --cgroup --fork --kill-child sh "$0" "$@"
fi

# /proc is still the host's here, so it tells the PID that the host knows.
read -r host_pid _ </proc/self/stat
mount -t proc proc /proc
echo "$name" >/proc/sys/kernel/hostname
mount_cgroups
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs -o mode=755 tmpfs /var/lib
mount --bind "$folder/log" /var/log
for file in hosts resolv.conf; do
	target=$(readlink -m /etc/$file) # often a link into /run, which is empty now
	case $target in /run/*) mkdir -p "${target%/*}" && touch "$target" ;; esac
	mount --bind "$folder/$file" "$target"
done

# The kubelet insists on setting these, and they belong to the whole host. It gets copies.
mkdir /run/sysctl
for setting in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
	kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
	cat /proc/sys/$setting >"/run/sysctl/${setting##*/}"
	mount --bind "/run/sysctl/${setting##*/}" /proc/sys/$setting
done
mount --make-rshared /

echo "$host_pid" >"$folder/pid.new"
mv "$folder/pid.new" "$folder/pid"
while :; do # a shell that waits also reaps orphans
	sleep 86400 &
	wait
done
