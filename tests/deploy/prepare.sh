#!/usr/bin/env bash
# prepare.sh roots|image FOLDER: makes what the tests in this folder run, from Debian's packages and
# this machine's Rust. It pulls no image and starts no daemon.
set -euo pipefail
[[ ${HAS_OWN_MOUNTS-} ]] || HAS_OWN_MOUNTS=1 exec unshare --mount "$0" "$@"
cd "$(dirname "$0")/../.."
folder=$2
mkdir -p "$folder"

images() {
  buildah --root "$folder/images" --runroot "$folder/images-run" --storage-driver overlay "$@"
}

# root NAME PACKAGE...: Debian with these packages.
root() {
  local root=$folder/$1
  rm -rf "$root" && cp -a "$folder/debian" "$root"
  DEBIAN_FRONTEND=noninteractive chroot "$root" sh -c \
    'apt-get install -qq -y --no-install-recommends "$@" && apt-get clean' "$@" >/dev/null
}

# base NAME VARIABLE...: turns a root into an image, which trusts what this machine trusts.
base() {
  local name=$1 container bundle=/etc/ssl/certs/ca-certificates.crt
  shift
  install -D $bundle "$folder/$name/etc/trusted.crt"
  container=$(images from scratch)
  images copy --quiet "$container" "$folder/$name" /
  for variable in {PIP_CERT,SSL_CERT_FILE,CARGO_HTTP_CAINFO}=/etc/trusted.crt "$@"; do
    images config --env "$variable" "$container"
  done
  images commit --quiet --rm "$container" "localhost/$name"
  rm -rf "${folder:?}/$name"
}

roots() {
  rm -rf "$folder"/{debian,pytorch}
  debootstrap --variant minbase bookworm "$folder/debian" >/dev/null
  printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$folder/debian/usr/sbin/policy-rc.d"
  chroot "$folder/debian" sh -c 'apt-get update -qq && apt-get clean'

  root machine systemd systemd-sysv dbus polkitd sudo iproute2 procps openssl python3-venv curl \
    slurm-wlm containerd runc containernetworking-plugins etcd-server
  # Each test starts what it needs. Each machine has an identity of its own.
  systemctl --quiet --root "$folder/machine" disable munge slurmd slurmctld containerd etcd \
    apt-daily.timer apt-daily-upgrade.timer
  truncate --size 0 "$folder/machine/etc/"{machine-id,resolv.conf}
  rm -rf "$folder/machine/"{etc/hostname,var/lib/dbus/machine-id} "$folder/machine/dev/"*
  # Its users are others outside, as in machines.py. A change of owner clears the set-user-id bit.
  find "$folder/machine" -print0 | perl -0ne 'chomp; my (undef, undef, $mode, undef, $user, $group) = lstat;
    use POSIX; POSIX::lchown($user + (1 << 30), $group + (1 << 30), $_); chmod $mode, $_ unless -l'
  .venv/bin/uv pip install --quiet --compile-bytecode --python .venv/bin/python --python-version 3.11 \
    --target "$folder/pytorch" torch numpy

  local path=PATH=/usr/local/bin:/usr/bin:/usr/sbin
  root python python3-pip
  base python $path
  root rust gcc libc6-dev
  cp -a "$(rustc --print sysroot)"/{bin,lib} "$folder/rust/usr/local/"
  base rust $path
  root pause catatonit
  base pause $path
  local container=$(images from localhost/pause)
  images config --entrypoint '["catatonit", "-P"]' "$container"
  images commit --quiet --rm "$container" localhost/pause
}

image() {
  images build --isolation chroot --layers --pull-never --file deploy/Dockerfile --tag localhost/reknit:0.1.0 \
    --build-arg BASE=localhost/python --build-arg RUST=localhost/rust .
  for name in pause:latest reknit:0.1.0; do
    images push --quiet --disable-compression "localhost/$name" "oci:$folder/layout:localhost/$name"
  done
  chmod -R a+rX "$folder/layout"
}

"$1"
