# An Arm64 Slurm node under systemd-boot. Its packages are unpacked, but not yet installed.
. /lab-setup/common.sh

mount -t devtmpfs devtmpfs /dev
mount -t proc proc /proc
mount -t sysfs sysfs /sys
ln -s mawk /usr/bin/awk
printf '#!/bin/sh\nexit 101\n' > /usr/sbin/policy-rc.d
chmod +x /usr/sbin/policy-rc.d
echo force-unsafe-io > /etc/dpkg/dpkg.cfg.d/lab
echo lab-node > /etc/hostname
echo '127.0.0.1 localhost lab-node' > /etc/hosts
echo 'LABEL=labroot / ext4 defaults 0 0' > /etc/fstab
touch /var/lib/dpkg/status
# With no other type of key configured, the SSH server's installation makes none.
install -m 600 host_key /etc/ssh/ssh_host_ed25519_key
install -m 644 host_key.pub /etc/ssh/ssh_host_ed25519_key.pub
{ echo 'HostKey /etc/ssh/ssh_host_ed25519_key'; cat /usr/share/openssh/sshd_config; } \
    > /etc/ssh/sshd_config
printf 'MODULES=list\nCOMPRESS=cat\nBUSYBOX=n\nFSTYPE=ext4\n' > /etc/initramfs-tools/conf.d/lab
echo virtio_blk > /etc/initramfs-tools/modules

for package in base-passwd base-files dpkg libc6; do
    dpkg --install --force-depends debs/"$package"_*.deb
done
mkdir last
mv debs/systemd-boot_*.deb last
dpkg --install --skip-same-version --force-depends,confold debs/*.deb

useradd --create-home --password '*' lab
echo 'lab ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/lab
install -D -m 644 user_key.pub /root/.ssh/authorized_keys
install -D -m 644 user_key.pub /home/lab/.ssh/authorized_keys
printf '[Match]\nType=ether\n[Network]\nAddress=10.0.2.15/24\nGateway=10.0.2.2\n' \
    > /etc/systemd/network/lab.network
systemctl enable systemd-networkd
systemctl mask dpkg-db-backup.timer fstrim.timer systemd-networkd-wait-online.service \
    getty.target ldconfig.service
configure_slurm 1

systemd-machine-id-setup
mount_esp /dev/nvme0n1p2
echo "root=LABEL=labroot ro console=ttyAMA0 $ARGUMENTS" > /etc/kernel/cmdline
# Without udev, bootctl cannot read the partition's type.
export SYSTEMD_RELAX_ESP_CHECKS=1
dpkg --install last/*.deb
bootctl install --no-variables
release=$(ls /usr/lib/modules)
kernel-install add "$release" "/boot/vmlinuz-$release" "/boot/initrd.img-$release"
cat /boot/efi/loader/entries/*
rm /usr/sbin/policy-rc.d
finish /boot/efi
