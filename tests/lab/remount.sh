# In new mount and cgroup namespaces, makes /sys show only the caller's own links and cgroups.
# shellcheck shell=bash
set -eu
umount -R /sys
mount -t sysfs -o ro sysfs /sys
mount -t tmpfs tmpfs /sys/fs/cgroup
while IFS=: read -r _ controllers _; do
  case $controllers in
    "") mount -m -t cgroup2 cgroup2 /sys/fs/cgroup/unified ;;
    name=*) mount -m -t cgroup -o "none,$controllers" cgroup "/sys/fs/cgroup/${controllers#name=}" ;;
    *) mount -m -t cgroup -o "$controllers" cgroup "/sys/fs/cgroup/$controllers" ;;
  esac
done </proc/self/cgroup
