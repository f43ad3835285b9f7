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
    modprobe@efi_pstore.service
echo 'KexAlgorithms curve25519-sha256,curve25519-sha256@libssh.org' > /etc/ssh/sshd_config.d/lab.conf
