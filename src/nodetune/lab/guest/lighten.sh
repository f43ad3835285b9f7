# Spares the emulated CPU work that tells us nothing about a node. It runs once in each guest.
set -eux
install -D -m 644 -t /usr/lib/python3/dist-packages lab_bytecode.py
echo 'import builtins, lab_bytecode; builtins.compile = lab_bytecode.compile_once' \
    > /usr/lib/python3/dist-packages/lab_bytecode.pth
python3 -m py_compile /usr/lib/python3/dist-packages/lab_bytecode.py
mkdir /var/cache/lab-bytecode

# Each `systemctl daemon-reload` would run them all.
mkdir -p /etc/systemd/system-generators
for generator in /usr/lib/systemd/system-generators/systemd-*; do
    case $generator in
        *-fstab-generator | *-debug-generator | *-bless-boot-generator) ;;
        *) ln -s /dev/null /etc/systemd/system-generators/"${generator##*/}" ;;
    esac
done
systemctl mask e2scrub_all.timer e2scrub_reap.service systemd-tmpfiles-clean.timer \
    systemd-pstore.service systemd-binfmt.service proc-sys-fs-binfmt_misc.automount \
    sys-fs-fuse-connections.mount sys-kernel-config.mount getty-static.service \
    modprobe@configfs.service modprobe@drm.service modprobe@fuse.service \
    modprobe@efi_pstore.service \
    systemd-networkd-persistent-storage.service systemd-random-seed.service
echo 'KexAlgorithms curve25519-sha256,curve25519-sha256@libssh.org' > /etc/ssh/sshd_config.d/lab.conf

# Debian's initrd runs udev to find the root, which is always the first disk here.
release=$(ls /usr/lib/modules)
mkdir -p initrd/bin initrd/dev initrd/proc initrd/root initrd/modules
cp /usr/bin/busybox initrd/bin
install -m 755 init.sh initrd/init
number=10
for module in $(modprobe -S "$release" -a --show-depends virtio_pci virtio_blk crc32c_generic ext4 |
    awk '$1 == "insmod" && !seen[$2]++ {print $2}'); do
    number=$((number + 1))
    case $module in
        *.xz) busybox xzcat "$module" ;;
        *) cat "$module" ;;
    esac > initrd/modules/$number.ko
done
(cd initrd; find . | cpio --quiet -o -H newc) > /boot/initrd.img-"$release"
rm -f /usr/lib/udev/hwdb.bin
systemctl mask systemd-hwdb-update.service
