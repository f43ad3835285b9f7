# Runs on the host before the kernel is installed in the root that is its argument. An emulated
# CPU is slow to unpack every driver at each boot.
set -eu
mkdir -p "$1/etc/initramfs-tools/conf.d" "$1/usr/share/initramfs-tools/modules.d"
printf 'MODULES=list\nCOMPRESS=cat\nBUSYBOX=n\nFSTYPE=ext4\nRESUME=none\n' \
    > "$1/etc/initramfs-tools/conf.d/lab"
printf '%s\n' virtio_pci virtio_blk ext4 crc32c_generic \
    > "$1/usr/share/initramfs-tools/modules.d/lab"
