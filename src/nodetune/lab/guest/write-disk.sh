# Runs on the host under fakeroot, so that files keep their owners without root or a loop device.
set -eu
mkdir root
tar --numeric-owner -xf root.tar -C root --exclude='./dev/*'
tar --no-same-owner -xf setup.tar -C root
mke2fs -q -t ext4 -L labroot -d root -E offset=1048576 image/disk.raw "$1"
