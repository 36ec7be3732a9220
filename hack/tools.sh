#!/usr/bin/env bash
# Makes sure that the tools for each GROUP are at hand, and says what it installs.
#
#   hack/tools.sh GROUP...   groups: helm, lint, images, push, lab, e2e, callers, history, test, bench, vulncheck
#   hack/tools.sh path       prints a PATH that finds them
#   hack/tools.sh oldest     prints a folder with the oldest Kubernetes that the chart accepts
#   hack/tools.sh previous   prints a folder with the previous release of Culvert, built
#
# A tool on PATH is used if its version suits. Otherwise system programs come
# from apt, and the rest from conda-forge if micromamba is there, else from
# their publishers. Those go to a cache that all clones share: CULVERT_TOOLS.
set -euo pipefail

KUBERNETES=1.34.3
OLDEST_KUBERNETES=1.25.3
HELM=4.2.0
GOLANGCI_LINT=2.12.2
ETCD=3.6.5 # conda-forge has its own, older one
PROMETHEUS=2.34.0
COREDNS=1.8.4
METRICS_SERVER=v0.8.1
ACTIONLINT=1.7.12
GOVULNCHECK=v1.11.0
PREVIOUS_RELEASE=7e24960e42fa098eb8f5d5af7267734b464f399e # Culvert's own, from which the tests upgrade

clone=$(dirname "${BASH_SOURCE[0]}")/..
cache=${CULVERT_TOOLS:-${XDG_CACHE_HOME:-${HOME:-/root}/.cache}/culvert}
export PATH=$cache/bin:$PATH:/usr/sbin:/sbin

say() { echo "==> $*" >&2; }
die() { echo "hack/tools.sh: $*" >&2 && exit 1; }
have() { command -v "$1" >/dev/null; }
is_root() { [[ $EUID == 0 ]]; }

# reports PATTERN COMMAND...: whether the command's output matches.
reports() { [[ $("${@:2}" 2>/dev/null) =~ $1 ]]; }

# A Debian package is wanted unless what it provides is there already.
provided() {
	case $1 in
	busybox-static) have busybox && ! ldd "$(command -v busybox)" &>/dev/null ;;
	ca-certificates) [[ -e /etc/ssl/certs/ca-certificates.crt ]] ;;
	containerd) have containerd && have ctr ;;
	containernetworking-plugins) [[ -e /usr/lib/cni/host-local || -e /usr/libexec/cni/host-local || -e /opt/cni/bin/host-local ]] ;;
	iproute2) have ip && have ss ;;
	iptables) have xtables-nft-multi && have xtables-legacy-multi ;;
	libc6-dev) [[ -e /usr/include/stdlib.h ]] ;;
	lib*) reports 'ok installed' dpkg-query --status "$1" ;;
	nftables) have nft ;;
	systemd) have systemd-analyze ;;
	tinyproxy-bin) have tinyproxy ;;
	util-linux) have nsenter && have unshare ;;
	vde-switch) have vde_switch ;;
	vde-wirefilter) have wirefilter ;;
	*) have "$1" ;;
	esac
}

# A source that is broken, such as a third party's, rarely holds what is wanted here.
refresh_apt() { apt-get update -qq </dev/null >&2 || say "Going on with the apt sources that work"; }

packages() {
	local package missing=()
	for package; do provided "$package" || missing+=("$package"); done
	((${#missing[@]})) || return 0
	if ! have apt-get || ! is_root; then
		die "install these Debian packages, or your system's like, and try again: ${missing[*]}"
	fi
	say "Installing with apt: ${missing[*]}"
	refresh_apt
	DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" </dev/null >&2
}

# expose FOLDER PROGRAM...: puts programs from somewhere below FOLDER on PATH.
expose() {
	local program file
	for program in "${@:2}"; do
		file=$(find "$1" -type f -name "$program" -perm -u+x -print -quit)
		[[ $file ]] || return 1
		ln -sf "$file" "$cache/bin/$program"
	done
	hash -r
}

from_conda() { # FOLDER PACKAGE...
	have micromamba || return 1
	say "Installing from conda-forge into $1: ${*:2}"
	rm -rf "$1"
	micromamba create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "${@:2}" </dev/null >&2
}

# from_publisher FOLDER ARCHIVE_URL CHECKSUMS_URL: the checksum file holds one SHA-256, or one for each file name.
from_publisher() {
	local folder=$1 file=${2##*/} expected
	packages curl ca-certificates
	say "Downloading $2 into $folder"
	rm -rf "$folder" && mkdir -p "$folder"
	expected=$(curl -fsSL --retry 3 "$3" | awk -v file="$file" 'NF == 1 || $2 == file || $2 == "*" file { print $1 }')
	[[ $expected =~ ^[0-9a-f]{64}$ ]] || die "$3 has no checksum for $file"
	curl -fL --retry 3 --progress-bar -o "$folder/$file" "$2"
	sha256sum --check --quiet <<<"$expected  $folder/$file" || die "$file does not match its published checksum"
	tar -xzf "$folder/$file" --no-same-owner -C "$folder"
	rm "$folder/$file"
}

# obtain NAME "PROGRAM..." "CONDA_PACKAGE..." ARCHIVE_URL CHECKSUMS_URL
obtain() {
	local folder=$cache/$1 programs specs
	read -ra programs <<<"$2"
	read -ra specs <<<"$3"
	mkdir -p "$cache/bin"
	from_conda "$folder" "${specs[@]}" || from_publisher "$folder" "$4" "$5"
	expose "$folder" "${programs[@]}" || die "$folder lacks one of: $2"
}

platform() { echo "$(go env GOHOSTOS)-$(go env GOHOSTARCH)"; }

daemons=(kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubelet)

obtain_kubernetes() { # VERSION
	local url
	url=https://dl.k8s.io/v$1/kubernetes-server-$(platform).tar.gz
	obtain kubernetes "${daemons[*]} kubectl kubeadm" "kubernetes-server=$1 kubernetes-node=$1 kubernetes-client=$1" "$url" "$url.sha256"
}

# It gets a cache of its own, so that it is on no PATH unless asked for.
need_oldest_kubernetes() {
	local cache=$cache/kubernetes-$OLDEST_KUBERNETES
	[[ -x $cache/bin/kubeadm ]] || obtain_kubernetes "$OLDEST_KUBERNETES"
	echo "$cache/bin"
}

need_kubernetes() {
	local program suits=true usable='v1\.3[45]\.'
	for program in "${daemons[@]}"; do reports "$usable" "$program" --version || suits=false; done
	if $suits && reports "Client Version: $usable" kubectl version --client && reports "$usable" kubeadm version; then return; fi
	obtain_kubernetes "$KUBERNETES"
}

need_etcd() {
	if reports 'etcd Version: 3\.(4\.(1[6-9]|[2-9][0-9])|[5-9]\.)' etcd --version; then return; fi
	local release=https://github.com/etcd-io/etcd/releases/download/v$ETCD
	obtain etcd etcd "etcd>=3.4.16" "$release/etcd-v$ETCD-$(platform).tar.gz" "$release/SHA256SUMS"
}

need_helm() {
	if reports '^v4\.' helm version --short; then return; fi
	local url
	url=https://get.helm.sh/helm-v$HELM-$(platform).tar.gz
	obtain helm helm "kubernetes-helm=$HELM" "$url" "$url.sha256sum"
}

need_linter() {
	# conda-forge's build does not know its own version. What counts is that it reads this Go and our configuration.
	if reports 'built with go1\.(2[6-9]|[3-9][0-9])' golangci-lint version && reports gofmt golangci-lint help formatters; then return; fi
	local release=https://github.com/golangci/golangci-lint/releases/download/v$GOLANGCI_LINT/golangci-lint-$GOLANGCI_LINT
	obtain golangci-lint golangci-lint "golangci-lint=$GOLANGCI_LINT" "$release-$(platform).tar.gz" "$release-checksums.txt"
}

need_actionlint() {
	if have actionlint; then return; fi
	local release=https://github.com/rhysd/actionlint/releases/download/v$ACTIONLINT/actionlint_$ACTIONLINT
	obtain actionlint actionlint "actionlint=$ACTIONLINT" "${release}_$(platform | tr - _).tar.gz" "${release}_checksums.txt"
}

need_govulncheck() {
	if have govulncheck; then return; fi
	say "Building govulncheck into $cache/bin"
	GOBIN=$cache/bin go install "golang.org/x/vuln/cmd/govulncheck@$GOVULNCHECK"
}

# unpack PROGRAM PACKAGE...: for Debian packages that would start a server on this host if installed.
unpack() {
	local folder=$cache/$1 archive
	say "Unpacking Debian's ${*:2} into $folder"
	rm -rf "$folder" && mkdir -p "$folder" "$cache/bin"
	(cd "$folder" && apt-get download -qq -o APT::Sandbox::User=root "${@:2}" </dev/null >&2)
	for archive in "$folder"/*.deb; do dpkg-deb --extract "$archive" "$folder" && rm "$archive"; done
	expose "$folder" "$1" || die "$folder lacks $1"
}

need_nginx() {
	local program
	if program=$(command -v nginx) && [[ -e $(dirname "$(realpath "$program")")/../lib/nginx/modules/ngx_stream_module.so ]]; then return; fi
	have apt-get && is_root || die "install nginx with its stream module, laid out as in Debian, and try again"
	refresh_apt
	unpack nginx nginx nginx-light libnginx-mod-stream
}

# The client stays off PATH: the benchmark finds it beside the server.
need_openssh() {
	local libraries
	if have sshd; then return; fi
	have apt-get && is_root || die "install OpenSSH's server and client, and try again"
	refresh_apt
	mapfile -t libraries < <(apt-cache depends openssh-server openssh-client | awk '$1 == "Depends:" && $2 ~ /^lib.*[0-9]/ { print $2 }')
	packages "${libraries[@]}"
	unpack sshd openssh-server openssh-client
}

# conda-forge's Prometheus comes without it.
need_promtool() {
	if have promtool; then return; fi
	have apt-get && is_root || die "install promtool, which comes with Prometheus, and try again"
	refresh_apt
	if reports 'Package: promtool' apt-cache show promtool; then unpack promtool promtool; else unpack promtool prometheus; fi
}

need_prometheus() {
	if have prometheus; then return; fi # conda-forge's build does not know its own version.
	local release=https://github.com/prometheus/prometheus/releases/download/v$PROMETHEUS
	obtain prometheus prometheus "prometheus=$PROMETHEUS" "$release/prometheus-$PROMETHEUS.$(platform).tar.gz" "$release/sha256sums.txt"
}

need_coredns() {
	if have coredns; then return; fi
	local url
	url=https://github.com/coredns/coredns/releases/download/v$COREDNS/coredns_${COREDNS}_$(platform | tr - _).tgz
	obtain coredns coredns "coredns=$COREDNS" "$url" "$url.sha256"
}

# The tests also install its chart, which they find beside the program.
need_metrics_server() {
	local folder=$cache/metrics-server-$METRICS_SERVER module=sigs.k8s.io/metrics-server
	if [[ ! -e $folder/chart ]]; then
		say "Building metrics-server into $folder (this takes minutes, once)"
		# Without optimisation it builds sooner, and five nodes do not tax it.
		CGO_ENABLED=0 GOBIN=$folder go install -trimpath -gcflags='all=-N -l -dwarf=false' -ldflags='-s -w' "$module/cmd/metrics-server@$METRICS_SERVER"
		cp -r --no-preserve=mode "$(go env GOMODCACHE)/$module@$METRICS_SERVER/charts/metrics-server" "$folder/chart"
	fi
	mkdir -p "$cache/bin" && expose "$folder" metrics-server
}

# The benchmarks' module pins its version.
need_konnectivity_agent() {
	local folder bench=$clone/test/bench module=sigs.k8s.io/apiserver-network-proxy
	folder=$cache/konnectivity-$(go list -C "$bench" -m -f '{{.Version}}' $module)
	if [[ ! -e $folder/proxy-agent ]]; then
		say "Building the stock konnectivity agent into $folder"
		CGO_ENABLED=0 go build -C "$bench" -trimpath -ldflags='-s -w' -o "$folder/proxy-agent" $module/cmd/agent
	fi
	mkdir -p "$cache/bin" && expose "$folder" proxy-agent
}

need_history() {
	git -C "$clone" cat-file -e "$PREVIOUS_RELEASE" ||
		die "the upgrade tests build the previous release from commit $PREVIOUS_RELEASE, which git does not find here;" \
			'run "git fetch --unshallow" in a shallow clone, or else work in a full clone of the repository'
}

# It gets a version of its own, since a node would take images with the working tree's tag for the same ones.
need_previous_release() {
	local folder=$cache/culvert-$PREVIOUS_RELEASE version=0.0.0-previous
	if [[ ! -e $folder/built ]]; then
		need_history
		say "Building the previous release into $folder"
		rm -rf "$folder" && mkdir -p "$folder"
		git -C "$clone" archive "$PREVIOUS_RELEASE" | tar -x --no-same-owner -C "$folder"
		sed -i -E "s/^(version|appVersion):.*/\1: $version/" "$folder"/charts/*/Chart.yaml
		MAKEFLAGS='' make --no-print-directory -C "$folder" images VERSION=$version >&2
		touch "$folder/built"
	fi
	echo "$folder"
}

image_packages=(iptables ca-certificates)
lab_packages=("${image_packages[@]}" iproute2 nftables conntrack ipset util-linux busybox-static containerd runc containernetworking-plugins)
test_packages=(curl gcc libc6-dev systemd) # the race detector; checking the agent's unit file

main() {
	local group
	(($#)) || die "name a group: helm, lint, images, push, lab, e2e, callers, history, test, bench or vulncheck"
	for group; do
		case $group in
		path) echo "$PATH" ;;
		helm) need_helm ;;
		lint) need_linter; need_actionlint ;;
		vulncheck) need_govulncheck ;;
		oldest) need_oldest_kubernetes ;;
		previous) need_previous_release ;;
		history) packages git; need_history ;;
		images) packages "${image_packages[@]}" ;;
		push) packages ca-certificates ;;
		lab) packages "${lab_packages[@]}"; need_kubernetes; need_etcd; need_helm; need_coredns ;;
		bench) packages vde-switch vde-wirefilter; need_openssh ;;
		e2e) packages tinyproxy-bin git; need_nginx ;;
		callers) need_prometheus; need_konnectivity_agent; need_metrics_server ;;
		test) packages "${test_packages[@]}"; need_promtool ;;
		*) die "unknown group $group" ;;
		esac
	done
}

if [[ ${BASH_SOURCE[0]} == "$0" ]]; then main "$@"; fi
