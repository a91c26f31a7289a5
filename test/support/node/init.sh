#!/bin/bash
# init.sh DISK HOSTNAME: process 1 of a test machine, already in namespaces of its own.
set -euo pipefail
[ $$ = 1 ] || { echo "init.sh mounts over system directories, and runs only in a new PID namespace" >&2; exit 1; }
disk=$1

echo "$2" >/proc/sys/kernel/hostname
mount -t tmpfs tmpfs /run
for dir in /var/lib /var/log; do
  mkdir -p "$disk$dir"
  mount --bind "$disk$dir" $dir
done
for dir in /etc /opt /usr/local; do
  mkdir -p "$disk$dir" "$disk/work$dir"
  mount -t overlay overlay -o "lowerdir=$dir,upperdir=$disk$dir,workdir=$disk/work$dir" $dir
done
rm -f /etc/resolv.conf /etc/hosts
touch /etc/resolv.conf
echo "127.0.0.1 localhost $2" >/etc/hosts

cgroups=/sys/fs/cgroup
if [ -e $cgroups/cgroup.controllers ]; then
  mount -t sysfs sysfs /sys
  mount -t cgroup2 cgroup2 $cgroups
  mkdir $cgroups/init.scope
  echo 0 >$cgroups/init.scope/cgroup.procs
  sed -E 's/[a-z_]+/+&/g' $cgroups/cgroup.controllers >$cgroups/cgroup.subtree_control
else
  mount -t sysfs sysfs /sys
  mount -t tmpfs tmpfs $cgroups
  while IFS=: read -r _ controllers _; do
    case $controllers in
    '') mount --mkdir -t cgroup2 cgroup2 $cgroups/unified ;;
    name=*) mount --mkdir -t cgroup -o "none,$controllers" cgroup "$cgroups/${controllers#name=}" ;;
    *) mount --mkdir -t cgroup -o "$controllers" cgroup "$cgroups/$controllers" ;;
    esac
  done </proc/self/cgroup
fi

# kubelet sets these for the whole kernel, so it gets copies that already hold what it wants. The boot ID is new too.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000 \
  "kernel/random/boot_id=$(cat /proc/sys/kernel/random/uuid)"; do
  original=/proc/sys/${setting%=*}
  [ -e "$original" ] || continue
  copy=$(mktemp -p /run)
  echo "${setting#*=}" >"$copy"
  chmod 644 "$copy"
  mount --bind "$copy" "$original"
done

mount --make-rshared /
echo 1 >/proc/sys/net/ipv4/ip_forward
trap 'exec bash "$(dirname "$0")/systemd.sh" "$disk"' USR1
echo ready
# While it waits, bash reaps orphans.
sleep infinity &
wait
