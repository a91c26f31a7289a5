#!/bin/bash
# Stands in for systemctl on a test machine, which has no systemd. It runs units from their files as they were at the
# last daemon-reload, with their capability bound and read-only directories, and never restarts one that exits.
set -euo pipefail
units=/etc/systemd/system state=/run/units
mkdir -p $state
verb=$1 unit=${*: -1}

show_files() {
  for file in "$units/$1" "$units/$1.d"/*.conf; do
    [ ! -f "$file" ] || { echo "# $file"; cat "$file"; echo; }
  done
}
values() { sed -n "s/^$1=//p" "$state/$unit.loaded" | sed 's/%%/%/g'; }
main_pid() {
  local pid
  pid=$(cat "$state/$unit.pid" 2>/dev/null) && grep -qs '^State:.[^Z]' "/proc/$pid/status" && echo "$pid" || echo 0
}
stop() {
  local pid
  pid=$(main_pid)
  [ "$pid" = 0 ] || kill "$pid"
  while [ "$(main_pid)" != 0 ]; do sleep 0.05; done
}
start() (
  set -a
  eval "$(values Environment | sed 's/^/export /')"
  for file in $(values EnvironmentFile); do [ ! -f "${file#-}" ] || . "${file#-}"; done
  set +au
  eval "$(values ExecStartPre | sed 's/^[-+]*//')"
  eval "set -- $(values ExecStart | tail -1)"
  if [ "$(values ProtectSystem)" = strict ]; then
    eval "writable=$(values ReadWritePaths)"
    capabilities=$(values CapabilityBoundingSet | sed 's/ *CAP_/,+/g' | tr '[:upper:]' '[:lower:]')
    confine='mount --bind "$0" "$0"; for dir in /etc /opt /run /var/lib /var/log; do mount -o remount,bind,ro $dir; done'
    set -- unshare --mount sh -ec "$confine"'; exec "$@"' "${writable#-}" \
      setpriv --no-new-privs "--bounding-set=-all$capabilities" "$@"
  fi
  cd /
  setsid "$@" >>"/var/log/${unit%.service}.log" 2>&1 </dev/null &
  echo $! >"$state/$unit.pid"
)

case $verb in
cat) show_files "$unit" ;;
show) main_pid ;;
daemon-reload) for name in kubelet outpost; do show_files $name.service >"$state/$name.service.loaded"; done ;;
enable) ln -sf "$units/$unit" "$units/multi-user.target.wants/$unit" ;;
is-enabled) [ -e "$units/multi-user.target.wants/$unit" ] && echo enabled ;;
disable) stop && rm -f "$units/multi-user.target.wants/$unit" ;;
stop) stop ;;
restart) stop && start ;;
*) echo "systemctl $verb is not stood in for" >&2 && exit 1 ;;
esac
