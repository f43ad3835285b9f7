#!/bin/busybox sh
# The whole of the lab node's initrd.
PATH=/bin
busybox mount -t devtmpfs devtmpfs /dev
busybox mount -t proc proc /proc
for module in /modules/*; do busybox insmod "$module"; done
init=/sbin/init access=ro
for argument in $(busybox cat /proc/cmdline); do
    case $argument in
        init=*) init=${argument#init=} ;;
        rw) access=rw ;;
    esac
done
until busybox mount -t ext4 -o $access /dev/vda1 /root; do busybox sleep 1; done
busybox mount -t sysfs sysfs /root/sys
busybox mount -o move /proc /root/proc
busybox mount -o move /dev /root/dev
exec busybox switch_root /root "$init" "$@"
