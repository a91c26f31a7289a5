#!/bin/bash
# systemd.sh DISK: takes over from init.sh as process 1 of a test machine, and becomes the real systemd.
# A whole boot would set the kernel's parameters and clock and clean /tmp, all of which are the host's too. So systemd
# gets none of the host's services or generators, no console, and the kernel's settings read-only.
set -euo pipefail
[ $$ = 1 ] || { echo "systemd.sh mounts over system directories, and runs only in a new PID namespace" >&2; exit 1; }
disk=$1

if [ ! -d "$disk/root" ]; then
  rm -rf /etc/systemd/system /etc/systemd/*.conf.d /etc/fstab
  mkdir /etc/systemd/system "$disk/root" "$disk/work/root"
  cat /proc/sys/kernel/hostname >/etc/hostname
  printf '[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=\nRateLimitBurst=0\n' >/etc/systemd/journald.conf
fi
mount -t overlay overlay -o "lowerdir=/root,upperdir=$disk/root,workdir=$disk/work/root" /root

mount --mkdir -t tmpfs -o mode=755 tmpfs /run/dev
cp -a /dev/{null,zero,full,random,urandom,tty,kmsg,fd,stdin,stdout,stderr} /run/dev
mount --mkdir -t devpts -o newinstance,ptmxmode=666 devpts /run/dev/pts
ln -s pts/ptmx /run/dev/ptmx
mount --rbind /run/dev /dev

mount --rbind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
for dir in /proc/sys /sys; do mount -o remount,bind,ro $dir; done

units=/run/systemd/system
mkdir -p $units/sysinit.target.wants /run/no-generators
cp /lib/systemd/system/{sysinit,basic,sockets,multi-user,network,shutdown}.target $units
cp /lib/systemd/system/systemd-journald.{service,socket} $units
ln -s ../systemd-journald.service $units/sysinit.target.wants

exec env -i container=outpost-test SYSTEMD_UNIT_PATH=/run/systemd/transient:/etc/systemd/system:$units \
  SYSTEMD_GENERATOR_PATH=/run/no-generators SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/run/no-generators \
  /lib/systemd/systemd --unit=multi-user.target --log-target=journal
