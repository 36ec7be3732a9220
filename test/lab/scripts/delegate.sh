#!/bin/sh
# delegate.sh FOLDER: under cgroup v2, empties a booted node's root cgroup and
# hands its controllers down, so that the kubelet can make cgroups for pods.
set -eu
read -r group <"$1/cgroups"
[ -e "$group/cgroup.subtree_control" ] || exit 0
while read -r pid <"$group/cgroup.procs"; do
	echo "$pid" >"$group/init/cgroup.procs" || [ ! -d "/proc/$pid" ]
done
read -r controllers <"$group/cgroup.controllers"
for controller in $controllers; do
	echo "+$controller" >"$group/cgroup.subtree_control"
done
